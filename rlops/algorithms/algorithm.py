"""An RLlib Algorithm whose training step feeds its LearnerGroup from the array sampler."""

from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.utils import force_list

from rlops.algorithms.engine import LEARNER_FILE, Iteration, on_learners, require_finite
from rlops.algorithms.feeds import FreshFeed, ReplayFeed
from rlops.algorithms.learners import state
from rlops.algorithms.learners.appo import APPOColumnLearner
from rlops.algorithms.learners.base import ColumnLearner, LearnerResult, policy_id
from rlops.algorithms.learners.off_policy import DQNColumnLearner, SACColumnLearner
from rlops.algorithms.learners.ppo import PPOColumnLearner
from rlops.algorithms.settings import rllib_config
from rlops.config.algos import DQNConfig, OnPolicyConfig
from rlops.config.schema import Config
from rlops.envs.seeding import derive_seed
from rlops.errors import ConfigError
from rlops.models.policy_set import PolicySet, load_tensors, save_tensors
from rlops.plan.model import Plan
from rlops.runtime.worker import Fragment, SampleRequest
from rlops.runtime.worker_group import WorkerGroup
from rlops.sampling.batches import VTRACE_STEPS
from rlops.sampling.columns import to_arrays
from rlops.sampling.tasks import TaskRequest
from rlops.sampling.transitions import merge_episodes

_LEARNERS = {
    "ppo": PPOColumnLearner,
    "appo": APPOColumnLearner,
    "dqn": DQNColumnLearner,
    "sac": SACColumnLearner,
}


class ArrayAlgorithm(Algorithm):
    def __init__(
        self,
        config: Config,
        plan: Plan,
        runners: WorkerGroup,
        policy_set: PolicySet,
        logs: Path,
        placement_group: Any = None,
    ) -> None:
        self.policy_set = policy_set
        self._job, self._plan, self._runners = config, plan, runners
        self._logs, self._placement_group = logs, placement_group
        self._ids = {name: policy_id(index) for index, name in enumerate(policy_set.trained)}
        algo = config.algo
        self._feed = FreshFeed() if isinstance(algo, OnPolicyConfig) else ReplayFeed(algo, policy_set.trained)
        self._requested = False
        self._env_steps = 0
        self._tasks: TaskRequest | None = None
        self._defaults = _array_config(
            config, plan, {self._ids[name]: policy_set.policies[name].spec for name in self._ids}
        )
        try:
            self._defaults.validate()
        except ValueError as error:
            raise ConfigError(f"RLlib refuses the algo settings: {error}") from None
        super().__init__(self._defaults)

    def get_default_config(self) -> AlgorithmConfig:
        return type(self._defaults)()

    def setup(self, config: AlgorithmConfig) -> None:
        self.env_runner_group = None
        self.callbacks = [each() for each in force_list(config.callbacks_class)]
        self._set_up_metrics()
        self.learner_group = LearnerGroup(
            config=config,
            module_spec=MultiRLModuleSpec(rl_module_specs={}),
            placement_group=self._placement_group,
        )
        weights = {self._ids[name]: self.policy_set.policies[name].weights for name in self._ids}
        on_learners(
            self.learner_group, state.adopt_weights, weights=weights, threads=self._plan.learner_threads
        )
        arguments = {"algorithm": self, "metrics_logger": self.metrics}
        make_callback(
            "on_algorithm_init", self.callbacks, config.callbacks_on_algorithm_init, kwargs=arguments
        )

    def iterate(self, env_steps: int, tasks: TaskRequest | None) -> Iteration:
        self._env_steps, self._tasks = env_steps, tasks
        self.train()
        return self._iteration_report

    def step(self) -> dict[str, Any]:
        """The stock one wraps `training_step` in metrics and syncs for env runners that are not there."""
        self.training_step()
        report = self._iteration_report
        return {"num_env_steps_sampled_lifetime": self._env_steps + report.env_steps, **report.metrics}

    def training_step(self) -> None:
        if not self._requested:
            self._request()
        self._requested = False
        fragments = self._runners.collect()
        # A batch from before any statistics existed only measures them.
        measuring = {name for name, moments in self._order.moments.items() if moments and not moments.count}
        self._absorb(fragments)
        if self._plan.overlap:
            self._request()

        started = perf_counter()
        steps = sum(fragment.env_steps for fragment in fragments)
        metrics = self._learn(fragments, measuring, self._env_steps + steps)
        for key in {key for fragment in fragments for key in fragment.gauges}:
            metrics[key] = max(fragment.gauges.get(key, 0) for fragment in fragments)
        metrics["workers/restarts"] = self._runners.restarts
        spent = {
            key: float(np.mean([each.seconds[key] for each in fragments])) for key in fragments[0].seconds
        }
        spent["other"] = spent.pop("total") - spent["env"] - spent["inference"]
        spent["learning"] = perf_counter() - started
        self._iteration_report = Iteration(
            steps, merge_episodes([each.episodes for each in fragments]), spent, metrics
        )

    def write_state(self, folder: Path) -> None:
        learner = on_learners(self.learner_group, state.snapshot)
        save_tensors({name: learner[module] for name, module in self._ids.items()}, folder / LEARNER_FILE)
        self._feed.write_state(folder)

    def read_state(self, folder: Path, env_steps: int) -> None:
        saved = {self._ids[name]: each for name, each in load_tensors(folder / LEARNER_FILE).items()}
        on_learners(self.learner_group, state.restore, state=saved, env_steps=env_steps)
        self._feed.read_state(folder)

    def cleanup(self) -> None:
        """Workers first: RLlib's learners remove the placement group, which kills all that is in it."""
        if self._placement_group is not None:
            self._runners.close()
        super().cleanup()

    def get_auto_filled_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The stock ones include a deep copy of the config, at every iteration."""
        return {}

    def _setup_logdir(self) -> None:
        """Not under ~/ray_results, which may be read-only."""
        self._logdir = str(self._logs)

    def _request(self) -> None:
        policies, algo = self.policy_set.policies, self._job.algo
        self._order = SampleRequest(
            weights={name: policies[name].weights for name in self._ids},
            moments={name: policies[name].moments for name in self._ids},
            tasks=self._tasks,
            epsilon=value_at(algo.epsilon, self._env_steps) if isinstance(algo, DQNConfig) else 0,
        )
        self._runners.request(self._order)
        self._requested = True

    def _absorb(self, fragments: list[Fragment]) -> None:
        moments = {
            name: policy.moments for name, policy in self.policy_set.policies.items() if policy.moments
        }
        for fragment in fragments:
            for name, new in fragment.moments.items():
                moments[name] += new
        masked = {name: True for fragment in fragments for name in fragment.masked}
        self.policy_set = self.policy_set.with_changes("moments", moments).with_changes("masked", masked)

    def _learn(self, fragments: list[Fragment], measuring: set[str], steps_after: int) -> dict[str, float]:
        seed = derive_seed(self._job.seed, steps_after)
        batches = self._feed.batches(
            fragments, self.policy_set, measuring, self._env_steps, steps_after, seed
        )
        if not batches:
            return {}
        torch.set_num_threads(self._plan.learner_threads)
        is_local = self.learner_group.is_local
        lesson: LearnerResult = on_learners(
            self.learner_group,
            ColumnLearner.learn,
            batches={
                self._ids[name]: batch if is_local else to_arrays(batch) for name, batch in batches.items()
            },
            steps_before=self._env_steps,
            steps_after=steps_after,
            seed=seed,
        )
        metrics = {"gpu/learner_peak_mb": lesson.peak_gpu_bytes / 2**20} if lesson.peak_gpu_bytes else {}
        for name in batches:
            learned = lesson.metrics[self._ids[name]]
            require_finite(name, learned, lesson.weights[self._ids[name]], steps_after)
            group = f"learner/{name}" if self.policy_set.multi_agent else "learner"
            metrics |= {f"{group}/{key}": value for key, value in learned.items()}
        self.policy_set = self.policy_set.with_changes(
            "weights", {name: lesson.weights[self._ids[name]] for name in batches}
        )
        return metrics


def value_at(schedule: float | list[tuple[int, float]], env_steps: int) -> float:
    if not isinstance(schedule, list):
        return schedule
    steps, values = zip(*schedule, strict=True)
    return float(np.interp(env_steps, steps, values))


def _array_config(config: Config, plan: Plan, specs: dict[str, Any]) -> AlgorithmConfig:
    algo = config.algo
    own: dict[str, Any] = {"policies": specs, "overlap": plan.overlap}
    more: dict[str, Any] = {
        "_learner_class": _LEARNERS[algo.name],
        "learner_config_dict": own,
        "num_env_runners": 0,
    }
    if isinstance(algo, OnPolicyConfig):
        # RLlib's own is per learner, and must fit fragments that its runners would make.
        own["minibatch_size"] = algo.minibatch_size
        more |= {"minibatch_size": None, "shuffle_batch_per_epoch": True}
    if algo.name == "appo":
        more |= {"rollout_fragment_length": VTRACE_STEPS + 1, "num_gpu_loader_threads": 0}
    return rllib_config(config, plan, seed=config.seed, **more)
