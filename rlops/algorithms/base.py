"""What an algorithm declares: its settings and limits, its network, its batch, its loss and its updates.

The planner imports algorithms, and must not wait for torch: import that, and RLlib, inside methods.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from rlops.config.algos import AlgoConfig
from rlops.config.policies import recurrent_choices
from rlops.config.schema import Config, PolicyConfig
from rlops.config.types import Count, Positive, PositiveFraction, Schedule, Whole
from rlops.errors import ConfigError, did_you_mean
from rlops.plan.traits import counted

if TYPE_CHECKING:
    from torch import Tensor

    from rlops.algorithms.learner import ColumnLearner
    from rlops.envs.contract import AgentSpec
    from rlops.sampling.batches import BatchBuilder
    from rlops.sampling.columns import Columns
    from rlops.sampling.moments import Moments

_COMMON_CURVES = ("kl", "kl_coeff", "explained_variance", "lr", "total_loss", "epochs")


class Algorithm(AlgoConfig):
    """An RL algorithm. Its fields are the `algo` keys, so an instance is immutable."""

    rllib_config: ClassVar[str] = "ray.rllib.algorithms.algorithm_config:AlgorithmConfig"
    rllib_learner: ClassVar[str] = "ray.rllib.core.learner.torch.torch_learner:TorchLearner"
    rllib_keys: ClassVar[tuple[str, ...]] = ()
    """The `algo.rllib` keys that it reads on the array sampler."""
    curves: ClassVar[dict[str, str]] = {}
    """The `learner/...` curves, and the names under which RLlib's loss logs them."""
    annealable: ClassVar[tuple[str, ...]] = ("lr",)
    """The keys that take a schedule, and so may be in `anneal`."""
    splits_batches: ClassVar[bool] = False
    """Its update gives each of several learners a part of every minibatch."""
    has_lean_loss: ClassVar[bool] = False
    """It has a `lean_loss` in place of RLlib's, which compiles to one graph."""

    def limits(self, config: Config) -> Iterator[str]:
        if self.num_learners > 1 and not self.splits_batches:
            yield (
                f"algo.num_learners={self.num_learners} does not work with algo={self.name}: only PPO's "
                "batch is divided among learners. Set it to 0 or 1, or use algo=ppo."
            )
        for name in self.losses.keys() & {*self.curves, *_COMMON_CURVES}:
            yield f"algo.losses.{name} would hide the curve learner/{name}. Give the loss another name."
        for key in self.anneal:
            if key not in self.annealable:
                advice = did_you_mean(key, self.annealable)
                yield f"algo.anneal has {key}, which algo={self.name} cannot anneal. {advice}"
            elif isinstance(getattr(self, key), list):
                yield f"algo.anneal has {key}, and algo.{key} is a schedule already. Keep one of the two."
        if self.anneal and not config.stop.env_steps:
            yield "algo.anneal ends at stop.env_steps, which is null. Set it, or set 'algo.anneal=[]'."

    def model_config(self, agent: AgentSpec, network: PolicyConfig) -> dict[str, Any]:
        # RLlib's head with a free standard deviation cannot take a time axis.
        return {"free_log_std": not agent.action.choices and not network.cell_size}

    def module_class(self, plain: type) -> type:
        """The class of the RLModule that learns, given that of the one that acts."""
        return plain

    def rllib_settings(self, stock_sampler: bool) -> dict[str, Any]:
        """Attributes of its RLlib AlgorithmConfig."""
        per_learner = self.train_batch_size // max(1, self.num_learners)
        common = self.pick("lr", "gamma", "grad_clip", "num_learners")
        return common | {"train_batch_size_per_learner": per_learner}

    def reward_size(self, moments: Moments, dense_critic: bool = True) -> float:
        """Returns what rewards are divided by: the RMS of nonzero ones, so that sparse ones stay near 1."""
        mean, nonzero, _ = moments.mean
        return math.sqrt((mean**2 + moments.variance[0]) / nonzero)

    def epsilon_at(self, env_steps: int) -> float:
        """The chance of a random action, for a policy that acts on action values."""
        return 0

    def batch(self, rollout: BatchBuilder) -> Columns:
        """The columns to learn from, made on the worker from one policy's new transitions."""
        raise NotImplementedError

    def loss(self, module: Any, batch: dict[str, Any], outputs: dict[str, Any]) -> Tensor | dict[str, Tensor]:
        """Of one minibatch; the terms of a dict are added up. By default it is `rllib_learner`'s."""
        raise NotImplementedError

    def amended_loss(
        self,
        learner: ColumnLearner,
        module_id: str,
        loss: Tensor,
        batch: dict[str, Any],
        outputs: dict[str, Any],
    ) -> Tensor:
        """Returns the `loss` of `rllib_learner`, changed where that learner lacks one of the settings."""
        return loss

    def mask_outputs(self, batch: dict[str, Any], outputs: dict[str, Any]) -> dict[str, Any]:
        """The module's outputs as the loss takes them, with illegal actions ruled out."""
        if "action_mask" not in batch:
            return outputs
        from rlops.sampling.distributions import apply_mask

        return outputs | {
            "action_dist_inputs": apply_mask(outputs["action_dist_inputs"], batch["action_mask"])
        }

    def prepare(self, learner: ColumnLearner) -> None:
        """Called once, when the learner has been built."""

    def update(self, learner: ColumnLearner, batches: dict[str, Columns]) -> None:
        """One iteration's gradient steps. `batches` is by module id."""
        raise NotImplementedError

    def pick(self, *keys: str) -> dict[str, Any]:
        return {key: getattr(self, key) for key in keys}


class OnPolicyAlgorithm(Algorithm):
    """An algorithm that makes a few passes over each new batch, and then drops it."""

    minibatch_size: Count = 256
    num_epochs: Count = 1

    def limits(self, config: Config) -> Iterator[str]:
        yield from super().limits(config)
        if self.minibatch_size > self.train_batch_size:
            yield (
                f"algo.minibatch_size={self.minibatch_size} is larger than "
                f"algo.train_batch_size={self.train_batch_size}. Lower the first or raise the second."
            )
        if self.target and (type(self).loss is Algorithm.loss or type(self).batch is Algorithm.batch):
            yield f"algo={self.target} needs the methods batch(rollout) and loss(module, batch, outputs)."

    def rllib_settings(self, stock_sampler: bool) -> dict[str, Any]:
        settings = super().rllib_settings(stock_sampler) | self.pick("num_epochs")
        if stock_sampler:
            return settings | {"minibatch_size": self.minibatch_size // max(1, self.num_learners)}
        # RLlib would check its own minibatch size against rollouts that its runners would make.
        return settings | {"minibatch_size": None, "shuffle_batch_per_epoch": True}

    def update(self, learner: ColumnLearner, batches: dict[str, Columns]) -> None:
        for module_id, batch in batches.items():
            for _ in range(self.num_epochs):
                for minibatch in learner.epoch(module_id, batch, self.minibatch_size):
                    learner.train_on(module_id, minibatch)
        learner.after_gradient_based_update(timesteps=learner.timesteps())

    def updates_per_step(self) -> float:
        return self.num_epochs / self.minibatch_size

    def describe_updates(self, env_steps: int) -> str:
        each = f", {self.minibatch_size // self.num_learners} per learner" if self.num_learners > 1 else ""
        return f"{counted(self.num_epochs, 'pass')} in minibatches of {self.minibatch_size} rows{each}"

    def cheaper_updates(self) -> str:
        if self.minibatch_size == self.train_batch_size:
            return "a lower algo.num_epochs"
        return f"algo.minibatch_size={min(self.minibatch_size * 2, self.train_batch_size)}"

    def for_timing(self) -> tuple[Self, float]:
        return replace(self, num_learners=0, num_epochs=1), self.num_epochs / max(1, self.num_learners)


class ReplayAlgorithm(Algorithm):
    """An algorithm that learns from a replay buffer, at a fixed number of replayed rows per env step."""

    steps_per_round: Count
    training_intensity: Positive
    replay_capacity: Count
    num_steps_sampled_before_learning_starts: Whole
    n_step: Count
    tau: PositiveFraction
    target_network_update_freq: Whole
    q_loss: Literal["auto", "mse", "huber"] = "huber"

    on_policy = False
    has_lean_loss = True
    steps_key = "steps_per_round"

    @property
    def shortest_rollout(self) -> int:
        return self.n_step

    @property
    def replay_rows(self) -> int:
        return self.replay_capacity

    @property
    def replayed_per_step(self) -> float:
        return self.training_intensity

    @property
    def priority_exponents(self) -> tuple[float, float] | None:
        """Alpha and beta of prioritised replay, which needs a loss that logs `td_error`. None: uniform."""
        return None

    @property
    def fixed_by_buffer(self) -> dict[str, str]:
        summed = {"algo.gamma": "the replay buffer holds n-step rewards that were discounted by it"}
        return {
            "algo.reward_scale": "the replay buffer holds rewards that were scaled by it",
            "env.wrappers": "the replay buffer holds observations and rewards that they made",
        } | (summed if self.n_step > 1 else {})

    def limits(self, config: Config) -> Iterator[str]:
        for choice in recurrent_choices(config):
            yield (
                f"{choice} does not work with algo={self.name}: it replays single steps, which carry no "
                "recurrent state. Use algo=ppo or algo=appo, or policy=mlp."
            )
        yield from super().limits(config)
        if self.replay_capacity < self.train_batch_size:
            yield (
                f"algo.replay_capacity={self.replay_capacity} cannot hold one batch of "
                f"algo.train_batch_size={self.train_batch_size}. Raise it."
            )
        if config.parallel.overlap is True:
            yield (
                f"parallel.overlap=true does not work with algo={self.name}, whose updates are tied to the "
                "steps sampled so far. Turn it off, or use algo=ppo or algo=appo."
            )

    def rllib_settings(self, stock_sampler: bool) -> dict[str, Any]:
        settings = super().rllib_settings(stock_sampler) | self.pick(
            "training_intensity",
            "num_steps_sampled_before_learning_starts",
            "n_step",
            "tau",
            "target_network_update_freq",
        )
        if stock_sampler:
            settings["replay_buffer_config"] = {
                "type": "EpisodeReplayBuffer",
                "capacity": self.replay_capacity,
            }
        return settings

    def batch(self, rollout: BatchBuilder) -> Columns:
        return rollout.n_step_transitions(self.gamma, self.n_step)

    def updates_by(self, env_steps: int) -> int:
        """The gradient steps due after `env_steps`, whatever the parallelism."""
        learning_steps = max(0, env_steps - self.num_steps_sampled_before_learning_starts)
        return int(learning_steps * self.training_intensity / self.train_batch_size)

    def update(self, learner: ColumnLearner, batches: dict[str, Columns]) -> None:
        """Each batch is [updates, rows, ...]."""
        updates = len(next(iter(batches.values()))["rewards"])
        weighted = {
            module_id: {"weights": batch["rewards"].new_ones(updates, self.train_batch_size)} | batch
            for module_id, batch in batches.items()
        }
        columns = {name: {key: each.unbind() for key, each in one.items()} for name, one in weighted.items()}
        losses = {name: self.lean_loss if self.is_lean(learner, name) else None for name in batches}
        is_prioritized = bool(self.priority_exponents)
        for index in range(updates):
            is_last = index == updates - 1
            for module_id, own in columns.items():
                minibatch = {key: values[index] for key, values in own.items()}
                terms = learner.train_on(module_id, minibatch, losses[module_id], is_last or is_prioritized)
                if terms and is_prioritized:
                    learner.td_errors[module_id].append(terms["td_error"])
                if terms and is_last:
                    learner.log(module_id, {name: terms[name] for name in self.curves})
            # Spread over the iteration's steps, so that targets and schedules do not depend on its size.
            self.after_step(learner, learner.timesteps(index + 1, of=updates))

    def is_lean(self, learner: ColumnLearner, module_id: str) -> bool:
        """Whether `lean_loss` gives what RLlib's module and loss would."""
        return not (learner.is_extended(module_id) or learner.specs[module_id].target)

    def lean_loss(
        self, learner: ColumnLearner, module_id: str, batch: Columns, report: bool
    ) -> tuple[Tensor, Columns]:
        """RLlib's loss without its logging. To report: a value for each of `curves`, and `td_error`."""
        raise NotImplementedError

    def td_target(self, batch: Columns, next_values: Tensor) -> Tensor:
        return batch["rewards"] + self.gamma ** batch["n_step"] * next_values.masked_fill(
            batch["terminateds"], 0
        )

    def prepare(self, learner: ColumnLearner) -> None:
        from rlops.algorithms.target_networks import TargetNetworks

        learner.target_networks = TargetNetworks(learner.module)

    def after_step(self, learner: ColumnLearner, timesteps: dict[str, int]) -> None:
        """Moves the target networks and the schedules. RLlib's way takes longer than a small update."""
        if learner.is_subclassed:
            return learner.after_gradient_based_update(timesteps=timesteps)
        if any(isinstance(each, list) for each in (self.lr, *self.rllib.values())):
            from ray.rllib.core.learner.learner import Learner

            Learner.after_gradient_based_update(learner, timesteps=timesteps)
        now = max(timesteps.values())
        for module_id in learner.specs:
            if now - learner.last_update_ts_by_mid[module_id] >= self.target_network_update_freq:
                learner.last_update_ts_by_mid[module_id] = now
                learner.target_networks.move(module_id, self.tau)

    def updates_per_step(self) -> float:
        return self.training_intensity / self.train_batch_size

    def describe_updates(self, env_steps: int) -> str:
        updates = env_steps * self.training_intensity / self.train_batch_size
        return f"then {counted(updates, 'update')} of {self.train_batch_size} replayed rows"

    def cheaper_updates(self) -> str:
        return f"algo.training_intensity={self.training_intensity / 2:g}"

    def for_timing(self) -> tuple[Self, float]:
        return replace(self, num_learners=0, num_steps_sampled_before_learning_starts=0), 1


def algorithm_of(config: Config) -> Algorithm:
    """`config.algo`, with the methods that the config package cannot name, and `anneal` as schedules."""
    if not isinstance(algo := config.algo, Algorithm):
        raise ConfigError(f"algo={algo.name} cannot train without its class. Set algo.target to it.")
    schedules: dict[str, Any] = {
        key: [(0, getattr(algo, key)), (config.stop.env_steps, 0)] for key in algo.anneal
    }
    return replace(algo, anneal=[], **schedules) if schedules else algo


def value_at(schedule: Schedule, env_steps: int) -> float:
    if not isinstance(schedule, list):
        return schedule
    import numpy as np

    steps, values = zip(*schedule, strict=True)
    return float(np.interp(env_steps, steps, values))
