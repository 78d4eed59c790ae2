"""The driver's side of learning: RLlib's LearnerGroup, what goes to it, and its files in a checkpoint."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec

from rlops.algorithms import learner_state
from rlops.algorithms.base import algorithm_of
from rlops.algorithms.compile_schedule import CompileSchedule
from rlops.algorithms.learner import ColumnLearner, LearnerResult, weights_of
from rlops.algorithms.learner_class import learner_class
from rlops.algorithms.replay import ReplayBuffers
from rlops.algorithms.settings import rllib_config, users_learner
from rlops.config.schema import Config
from rlops.envs.contract import derive_seed
from rlops.errors import ConfigError, Failure
from rlops.models.network import build_module
from rlops.models.policy_set import PolicySet, load_tensors, save_tensors
from rlops.plan.model import Plan, device_for
from rlops.sampling.columns import Arrays, Columns, to_arrays, to_tensors
from rlops.sampling.moments import Moments
from rlops.sampling.self_play import Games
from rlops.sampling.transitions import Episodes


class LearnerBroken(Failure):
    """A learner has died or diverged, so what it holds must not be saved."""


@dataclass(frozen=True)
class Samples:
    """One iteration's env steps, from all workers."""

    batches: dict[str, Columns]
    """By policy."""
    policies: PolicySet
    """With the statistics of these steps added."""
    env_steps: int
    episodes: Episodes
    """The columns of `returns` follow the order of `PolicySet.assignment`."""
    seconds: dict[str, float]
    """env, inference and other, as a worker spent them."""
    metrics: dict[str, float]
    global_states: Columns = field(default_factory=dict)
    """One column, `table`, if any critic is central."""
    games: Games = field(default_factory=Games)
    """Those that self-play finished."""
    global_moments: dict[str, Moments | None] = field(default_factory=dict)
    """By policy: what the workers normalised the global states with, or else the first statistics."""


class Learners:
    """A LearnerGroup of either sampler. `ids` gives each learning policy's module id."""

    def __init__(self, group: LearnerGroup, ids: dict[str, str], policies: PolicySet, threads: int) -> None:
        self.group = group
        self.ids = ids
        self._copies: dict[str, Any] = {}
        """Of remote learners' modules, once a callback has asked for them."""
        self.call(learner_state.start_from, weights=self._weights_by_id(policies), threads=threads)

    @property
    def is_local(self) -> bool:
        """The one learner is in this process."""
        return self.group.is_local

    def learn(self, samples: Samples, env_steps: int) -> tuple[PolicySet, dict[str, float]]:
        """The new policies, and the curves. `env_steps` is the run's count before these samples."""
        raise NotImplementedError

    def modules(self, policies: PolicySet) -> dict[str, Any]:
        """By policy: the learner's own RLModules, or copies if it is in another process."""
        if self.is_local:
            return self.call(lambda learner: {name: learner.module[each] for name, each in self.ids.items()})
        self._copies = self._copies or {name: build_module(policies.policies[name]) for name in self.ids}
        return dict(self._copies)

    def with_edits(self, policies: PolicySet, env_steps: int) -> PolicySet:
        """`policies` with whatever a callback has done to the weights of `modules`."""
        if self.is_local:
            return self._with_weights(policies, self.call(weights_of), {}, env_steps)
        copies = {self.ids[name]: to_arrays(each.state_dict()) for name, each in self._copies.items()}
        before = self._weights_by_id(policies)
        if all(np.array_equal(each, before[i][key]) for i in copies for key, each in copies[i].items()):
            return policies
        self.call(learner_state.set_weights, weights=copies)
        return self._with_weights(policies, self.call(weights_of), {}, env_steps)

    def write_state(self, folder: Path) -> None:
        """All that resuming needs beside the policies and the replay buffers."""
        state = self.call(learner_state.snapshot)
        save_tensors(
            {name: state[each] for name, each in self.ids.items()}, folder / learner_state.LEARNER_FILE
        )

    def write_replay(self, folder: Path) -> None:
        """Adds the replay buffers, if there are any, to a whole checkpoint. A failure leaves it as it was."""

    def read_state(self, folder: Path, env_steps: int, changed: Collection[str] = ()) -> None:
        """`changed` holds the keys that this resume has given other values."""
        saved = {
            self.ids[name]: learner_state.without_coefficients(each, changed)
            for name, each in load_tensors(folder / learner_state.LEARNER_FILE).items()
        }
        self.call(learner_state.restore, state=saved, env_steps=env_steps)

    def close(self) -> None:
        self.group.shutdown()

    def call(self, function: Callable[..., Any], **arguments: Any) -> Any:
        """On every learner. Returns the first one's result."""
        results = list(self.group.foreach_learner(function, **arguments))
        errors = [result.get() for result in results if not result.ok]
        if errors or len(results) < len(self.group):
            raise LearnerBroken(f"A learner failed: {errors[0] if errors else 'it died'}")
        return results[0].get()

    def _weights_by_id(self, policies: PolicySet) -> dict[str, Arrays]:
        return {module_id: policies.policies[name].weights for name, module_id in self.ids.items()}

    def _with_weights(
        self, policies: PolicySet, weights: dict[str, Arrays], curves: dict[str, Any], env_steps: int
    ) -> PolicySet:
        """Fails if any weight or curve is not finite. Both are by module id."""
        for name, module_id in self.ids.items():
            losses = curves.get(module_id, {})
            bad = [f"{key} is {value}" for key, value in losses.items() if not math.isfinite(value)]
            if bad or not all(np.isfinite(each).all() for each in weights[module_id].values()):
                raise LearnerBroken(
                    f"The loss of policy {name} is not finite at env step {env_steps}: "
                    f"{bad[0] if bad else 'nor are its weights'}. "
                    "Lower algo.lr. If the env's numbers are large, leave algo.normalize_rewards and "
                    "env.normalize_obs on."
                )
        for name, module in self._copies.items():
            module.load_state_dict(to_tensors(weights[self.ids[name]]))
        return policies.with_changes("weights", {name: weights[each] for name, each in self.ids.items()})


class ArrayLearners(Learners):
    """The learners of the array sampler, with the replay buffers if the algorithm has them."""

    def __init__(self, config: Config, plan: Plan, policies: PolicySet, placement_group: Any = None) -> None:
        algorithm = algorithm_of(config)
        self._seed, self._threads = config.seed, plan.learner_threads
        stack = config.env.frame_stack
        self.replay = None if algorithm.on_policy else ReplayBuffers(algorithm, policies, stack)
        # RLlib refuses many of the characters that agents' names have.
        ids = {name: f"policy_{index}" for index, name in enumerate(policies.trained)}
        specs = {ids[name]: policies.policies[name].spec for name in ids}
        self._compiling = CompileSchedule(config, plan, specs.values())
        settings = rllib_config(config, plan, seed=config.seed, num_env_runners=0)
        device = None
        if plan.learner_gpu and not algorithm.num_learners:
            device, settings.num_gpus_per_learner = device_for(plan.learner_gpu), 0
        made = learner_class(algorithm, users_learner(config), specs, plan.overlap, device)
        settings.learners(learner_class=made)
        try:
            settings.validate()
        except ValueError as error:
            raise ConfigError(f"RLlib refuses the algo settings: {error}") from None
        super().__init__(self._start_group(settings, placement_group), ids, policies, plan.learner_threads)

    def learn(self, samples: Samples, env_steps: int) -> tuple[PolicySet, dict[str, float]]:
        policies, compiled = samples.policies, env_steps >= self._compiling.start
        if compiled:
            self._compiling.announce()
        if (result := self.update(samples, env_steps, compiled)) is None:
            return policies, {}
        if compiled:
            self._compiling.report(result.compile_seconds, result.compile_problem)
        curves = {
            f"{each}/{key}": value for each in result.curves for key, value in result.curves[each].items()
        }
        metrics = learner_curves(result.user_curves | curves, self.ids, policies.multi_agent)
        if result.peak_gpu_bytes:
            metrics["gpu/learner_peak_mb"] = result.peak_gpu_bytes / 2**20
        return self._with_weights(
            policies, result.weights, result.curves, env_steps + samples.env_steps
        ), metrics

    def modules(self, policies: PolicySet) -> dict[str, Any]:
        if self.is_local:
            self._compiling.keep_plain()
        return super().modules(policies)

    def update(self, samples: Samples, env_steps: int, compiled: bool) -> LearnerResult | None:
        """None if there is nothing to learn from yet."""
        batches, steps_after = samples.batches, env_steps + samples.env_steps
        seed = derive_seed(self._seed, steps_after)
        if self.replay:
            self.replay.add(batches)
            batches = self.replay.draw(samples.policies, env_steps, steps_after, seed)
        if not batches:
            return None
        torch.set_num_threads(self._threads)
        is_local = self.is_local
        result: LearnerResult = self.call(
            ColumnLearner.learn,
            batches={self.ids[name]: each if is_local else to_arrays(each) for name, each in batches.items()},
            steps_before=env_steps,
            steps_after=steps_after,
            seed=seed,
            global_states=samples.global_states if is_local else to_arrays(samples.global_states),
            global_moments={each: samples.global_moments.get(name) for name, each in self.ids.items()},
            compiled=compiled,
        )
        for name, module_id in self.ids.items():
            if self.replay and module_id in result.td_errors:
                self.replay.set_priorities(name, result.td_errors[module_id])
        return result

    def _start_group(self, settings: Any, placement_group: Any) -> LearnerGroup:
        no_modules = MultiRLModuleSpec(rl_module_specs={})
        group = LearnerGroup(config=settings, module_spec=no_modules, placement_group=placement_group)
        if group.is_remote:
            # Its shutdown would remove the placement group, which holds other actors too.
            group._backend_executor._placement_group = None
        return group

    def write_replay(self, folder: Path) -> None:
        if self.replay:
            self.replay.write(folder)

    def read_state(self, folder: Path, env_steps: int, changed: Collection[str] = ()) -> None:
        super().read_state(folder, env_steps, changed)
        if self.replay:
            self.replay.read(folder, env_steps)


def learner_curves(values: dict[str, float], ids: dict[str, str], multi_agent: bool) -> dict[str, float]:
    """`MODULE_ID/KEY` as `learner/KEY`, or as `learner/POLICY/KEY` if there are several agents."""
    prefixes = {module_id: f"{name}/" if multi_agent else "" for name, module_id in ids.items()}
    curves = {}
    for path, value in values.items():
        head, _, key = path.partition("/")
        curves[f"learner/{prefixes[head]}{key}" if head in prefixes else f"learner/{path}"] = value
    return curves
