"""`sampler=rllib`: RLlib's own Algorithm, runners and connectors, around the same env and network."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import gymnasium
import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rlops.algorithms.engine import LEARNER_FILE, Iteration, on_learners, require_finite
from rlops.algorithms.learners import state
from rlops.algorithms.settings import rllib_config
from rlops.config.algos import OnPolicyConfig
from rlops.config.schema import Config
from rlops.envs.build import EnvShard, build_env
from rlops.envs.contract import SINGLE_AGENT
from rlops.envs.seeding import derive_seed
from rlops.errors import ConfigError, Failure, user_traceback
from rlops.models.modules import module_input, module_spec
from rlops.models.policy_set import PolicySet, PolicySpec, load_tensors, save_tensors
from rlops.plan.model import Plan
from rlops.runs.output import SecretMasker, guard_output
from rlops.sampling.tasks import TaskRequest
from rlops.sampling.transitions import Episodes

_LOGGED = {"policy_loss": "policy_loss", "value_loss": "vf_loss", "entropy": "entropy", "q_loss": "qf_loss"}


class StockEnv(gymnasium.Wrapper):
    """Encodes as the array sampler does, so that the checkpoint evaluates and exports like any other."""

    def __init__(self, context: Any) -> None:
        self._spec_of_policy: PolicySpec = context["policy"]
        index, count = context.worker_index, context["envs_per_worker"]
        # RLlib's vector_index is always 0, and its seeds overlap between runners.
        slot = context["built"] = context.get("built", -1) + 1
        if index and not slot:
            guard_output(SecretMasker(context["config"]))
        share = EnvShard(1, context["seed"], index * count + slot, slot, index, context.num_workers)
        self._seed: int | None = share.seed + share.first_slot
        super().__init__(build_env(context["config"], share).user_env(0))
        module = module_spec(self._spec_of_policy)
        self.observation_space, self.action_space = module.observation_space, module.action_space
        self._steps, self._running, self._finished = 0, [0.0, 0], []  # type: ignore[var-annotated]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=self._seed)
        self._seed, self._running = None, [0.0, 0]
        return self._encode(observation, info), info

    def step(self, action: Any) -> tuple[Any, ...]:
        decoded = self._spec_of_policy.agent.action.one_by_one(torch.tensor(action)[None])[0]
        observation, reward, terminated, truncated, info = self.env.step(decoded)
        encoded = self._encode(observation, info)
        self._steps += 1
        if not (np.isfinite(encoded).all() and np.isfinite(float(reward))):
            raise Failure(
                f"The env gave an observation or reward that is not finite, at its step {self._steps}."
            )
        self._running = [self._running[0] + float(reward), self._running[1] + 1]
        if terminated or truncated:
            self._finished.append(self._running)
        return encoded, reward, terminated, truncated, info

    def take_record(self) -> tuple[int, list[list[float]]]:
        """The steps, and the episodes' returns and lengths, since the last call."""
        record, self._steps, self._finished = (self._steps, self._finished), 0, []
        return record

    def _encode(self, observation: Any, info: Any) -> np.ndarray:
        codec = self._spec_of_policy.agent.observation
        if codec.mask_in(observation, info) is not None:
            raise ConfigError("sampler=rllib would ignore the env's action_mask. Use sampler=array.")
        row = torch.empty(codec.size, dtype=codec.dtype)
        codec.write_one(observation, row.numpy())
        return module_input(self._spec_of_policy, row).numpy()


class StockEngine:
    def __init__(self, config: Config, plan: Plan, launch: int, policy_set: PolicySet, logs: Path) -> None:
        self.policy_set = policy_set
        policy = policy_set.policies[SINGLE_AGENT]
        settings = _stock_config(config, plan, launch, policy.spec)

        class Local(settings.algo_class):  # type: ignore[name-defined]
            def _setup_logdir(self) -> None:
                self._logdir = str(logs)

        self._algorithm = _explained(lambda: Local(settings))
        weights = {DEFAULT_MODULE_ID: policy.weights}
        on_learners(
            self._algorithm.learner_group, state.adopt_weights, weights=weights, threads=plan.learner_threads
        )
        group = self._algorithm.env_runner_group
        group.sync_weights(from_worker_or_learner_group=self._algorithm.learner_group, inference_only=True)

    def iterate(self, env_steps: int, tasks: TaskRequest | None) -> Iteration:
        started = perf_counter()
        result = _explained(self._algorithm.train)
        by_runner = self._algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.env.unwrapped.call("take_record") if runner.env else ()
        )
        records = [record for each in by_runner for record in each]
        steps = sum(count for count, _ in records)
        if (
            not steps
            and self._algorithm.config.num_env_runners
            and perf_counter() - started > self._algorithm.config.sample_timeout_s
        ):
            raise Failure(
                "RLlib's runners gave no step within watchdog.stall_s. Raise it if the env is just slow."
            )
        finished = np.array([episode for _, episodes in records for episode in episodes]).reshape(-1, 2)
        zeros = np.zeros(len(finished), np.int64)
        learned = result.get(LEARNER_RESULTS, {}).get(DEFAULT_MODULE_ID, {})
        # RLlib reports NaN for a loss that it did not compute in this iteration.
        trained = learned.get("num_module_steps_trained", 0) > 0
        metrics = {
            ours: float(learned[theirs]) for ours, theirs in _LOGGED.items() if trained and theirs in learned
        }
        weights = on_learners(self._algorithm.learner_group, state.weights_of)[DEFAULT_MODULE_ID]
        require_finite(SINGLE_AGENT, metrics, weights, env_steps + steps)
        self.policy_set = self.policy_set.with_changes("weights", {SINGLE_AGENT: weights})
        episodes = Episodes(finished[:, :1], finished[:, 1].astype(np.int64), zeros, zeros)
        return Iteration(steps, episodes, {}, {f"learner/{key}": value for key, value in metrics.items()})

    def write_state(self, folder: Path) -> None:
        saved = on_learners(self._algorithm.learner_group, state.snapshot)
        save_tensors({SINGLE_AGENT: saved[DEFAULT_MODULE_ID]}, folder / LEARNER_FILE)

    def read_state(self, folder: Path, env_steps: int) -> None:
        saved = {DEFAULT_MODULE_ID: load_tensors(folder / LEARNER_FILE)[SINGLE_AGENT]}
        on_learners(self._algorithm.learner_group, state.restore, state=saved, env_steps=env_steps)
        # Schedules read this count, which RLlib takes only as a runner's report.
        earlier = MetricsLogger()
        earlier.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, env_steps, reduce="lifetime_sum")
        self._algorithm.metrics.aggregate([earlier.reduce()], key=ENV_RUNNER_RESULTS)

    def stop(self) -> None:
        self._algorithm.stop()


def _explained(work: Callable[[], Any]) -> Any:
    """RLlib wraps an env's error in others, some with no message."""
    try:
        return work()
    except Exception as error:
        cause: BaseException = error
        while inner := getattr(cause, "cause", None) or cause.__cause__:
            cause = inner
        if isinstance(cause, ConfigError | Failure):
            raise cause from None
        detail = getattr(error, "traceback_str", None) or user_traceback(cause)
        raise Failure(f"RLlib raised:\n{detail}") from None


def _stock_config(config: Config, plan: Plan, launch: int, policy: PolicySpec) -> Any:
    algo, seed = config.algo, derive_seed(config.seed, launch)
    more: dict[str, Any] = {
        "env": StockEnv,
        "env_config": {
            "config": config,
            "policy": policy,
            "seed": seed,
            "envs_per_worker": plan.envs_per_worker,
        },
        "_rl_module_spec": module_spec(policy),
        "seed": seed,
        "num_env_runners": plan.workers if plan.remote_workers else 0,
        "num_envs_per_env_runner": plan.envs_per_worker,
        "num_gpus_per_env_runner": plan.policy_gpu,
        "rollout_fragment_length": max(plan.fragment_lengths),
        "sample_timeout_s": config.watchdog.stall_s or 1e9,
        "restart_failed_env_runners": False,
        "normalize_actions": False,
        "disable_env_checking": True,
    }
    if isinstance(algo, OnPolicyConfig):
        more["minibatch_size"] = algo.minibatch_size // max(1, algo.num_learners)
    else:
        more["replay_buffer_config"] = {"type": "EpisodeReplayBuffer", "capacity": algo.replay_capacity}
    return rllib_config(config, plan, **more)
