"""One sampling worker: an env, the policies and the sampler. It lives in the driver or in a Ray actor.

Every order carries all that the worker must know, so a replacement needs no catching up.
"""

import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from rlops.config.policies import network_of
from rlops.config.schema import Config
from rlops.envs.build import EnvShard, Model
from rlops.envs.contract import AgentSpec, SlotEnv
from rlops.envs.seeding import derive_seed
from rlops.errors import ConfigError, Failure, user_traceback
from rlops.models.network import ModuleNetwork, make_policy
from rlops.models.policy_set import PolicySet
from rlops.plan.model import Plan
from rlops.runtime.pool import ProcessFault
from rlops.runtime.services import Services, env_device, open_env
from rlops.sampling.batches import Recipe, make_batch
from rlops.sampling.columns import Arrays, to_arrays
from rlops.sampling.distributions import EpsilonGreedy
from rlops.sampling.policy import Moments
from rlops.sampling.sampler import Rollout, Sampler
from rlops.sampling.tasks import TaskRequest
from rlops.sampling.transitions import Episodes
from rlops.utils import keep_freed_memory


class WorkerFault(Exception):
    """The worker's env raised, hung or died. A new one may do better."""


@dataclass(frozen=True)
class SampleRequest:
    """The dicts are by policy, and hold those that learn."""

    weights: dict[str, Arrays]
    moments: dict[str, Moments | None]
    tasks: TaskRequest | None = None
    epsilon: float = 0


@dataclass(frozen=True)
class Fragment:
    batches: dict[str, Any]
    """By policy: tensors from the driver's own worker, numpy from an actor."""
    moments: dict[str, Moments]
    """Of the new observations alone."""
    masked: set[str]
    episodes: Episodes
    env_steps: int
    seconds: dict[str, float]
    """env, inference, and total."""
    gauges: dict[str, float] = field(default_factory=dict)


class Worker:
    def __init__(
        self, config: Config, plan: Plan, index: int, epoch: tuple[int, int], services: Services
    ) -> None:
        """`epoch` is the run's count of launches and this worker's of replacements. Each gives new seeds."""
        keep_freed_memory()
        self._config = config
        self._plan = plan
        self._index = index
        self._epoch = epoch
        self._services = services
        self._model: Model | None = None
        self._env: SlotEnv | None = None
        self._sampler: Sampler | None = None
        self._rebuilds = 0
        self._thread = threading.get_ident()
        self.beats = 0
        self.on_beat: Callable[[], None] = lambda: None

    def describe(self) -> tuple[list[AgentSpec], bool]:
        """Builds the env. Returns its agents, and whether it is a multi-agent env."""
        env = self._open()
        return env.agents, env.multi_agent

    def equip(self, policy_set: PolicySet) -> None:
        self._policy_set = policy_set
        self._policies = {name: make_policy(saved) for name, saved in policy_set.policies.items()}

    def sample(self, order: SampleRequest, steps: int) -> Fragment:
        started = perf_counter()
        self._thread = threading.get_ident()
        torch.set_num_threads(self._plan.worker_threads)
        for name, weights in order.weights.items():
            policy = self._policies[name]
            assert isinstance(policy.network, ModuleNetwork)
            policy.network.load(weights)
            policy.set_moments(order.moments[name])
            if isinstance(policy.distribution, EpsilonGreedy):
                policy.distribution.epsilon = order.epsilon
        try:
            rollout = self._ready_sampler().sample(steps, order.tasks)
        except (ConfigError, Failure):
            raise
        except ProcessFault as fault:
            self.discard_env()
            raise WorkerFault(str(fault)) from None
        except Exception as error:
            self.discard_env()
            raise WorkerFault(f"its env raised:\n{user_traceback(error)}") from None
        return self._fragment(rollout, order, started)

    def heartbeat(self) -> int:
        """It changes with every call of an env's own."""
        env = self._env
        return self.beats + (env.calls if env else 0)

    def status(self) -> tuple[int, str]:
        """Called from another thread: a count that grows while the worker gets on, and where it is now."""
        return self.heartbeat(), stack_text(sys._current_frames().get(self._thread))

    def discard_env(self) -> None:
        """The next order gets a new one, with new seeds."""
        self._rebuilds += 1
        self.close()

    def close(self) -> None:
        env, self._env, self._sampler = self._env, None, None
        if env is not None:
            with suppress(Exception):
                env.close()

    def _beat(self) -> None:
        self.beats += 1
        self.on_beat()

    @property
    def _seed(self) -> int:
        return derive_seed(self._config.seed, *self._epoch, self._rebuilds)

    def _open(self) -> SlotEnv:
        if self._env is None:
            plan = self._plan
            self._thread = threading.get_ident()
            torch.set_num_threads(plan.worker_threads)
            share = EnvShard(
                slots=plan.envs_per_worker,
                seed=self._seed,
                first_slot=self._index * plan.envs_per_worker,
                worker_index=self._index + 1 if plan.remote_workers else 0,
                num_workers=plan.workers if plan.remote_workers else 0,
                device=env_device(self._config, plan),
            )
            self._model = self._model or self._services.worker_model(self._config, plan, share.device)
            self._env = open_env(self._config, plan, share, self._services, self._model)
        return self._env

    def _ready_sampler(self) -> Sampler:
        if self._sampler is None:
            first_slot = self._index * self._plan.envs_per_worker
            device = "cuda" if self._plan.policy_gpu else "cpu"
            self._sampler = Sampler(
                self._open(),
                self._policies,
                self._policy_set.assignment,
                self._seed,
                first_slot,
                device,
                self._beat,
            )
        return self._sampler

    def _fragment(self, rollout: Rollout, order: SampleRequest, started: float) -> Fragment:
        batches: dict[str, Any] = {}
        moments = {}
        for name in order.weights:
            transitions, policy = rollout.transitions[name], self._policies[name]
            if len(transitions.last):
                batch = make_batch(transitions, policy, self._recipe(name))
                batches[name] = to_arrays(batch) if self._plan.remote_workers else batch
                if policy.moments:
                    moments[name] = Moments.of(transitions.rows["obs"])
        masked = {name for name, each in rollout.transitions.items() if "action_mask" in each.rows}
        seconds = {"env": rollout.env_seconds, "inference": rollout.inference_seconds}
        gauges = (
            {"gpu/worker_peak_mb": torch.cuda.max_memory_allocated() / 2**20}
            if torch.cuda.is_initialized()
            else {}
        )
        seconds["total"] = perf_counter() - started
        return Fragment(batches, moments, masked, rollout.episodes, rollout.env_steps, seconds, gauges)

    def _recipe(self, name: str) -> Recipe:
        algo, network = self._config.algo, network_of(self._config, name)
        has_memory = self._policies[name].network.initial_state is not None
        return Recipe(
            algo.name,
            algo.gamma,
            algo.reward_scale,
            getattr(algo, "lambda_", 1),
            getattr(algo, "n_step", 1),
            network.kwargs.get("max_seq_len", network.max_seq_len or 20) if has_memory else None,
        )


def stack_text(frame: FrameType | None) -> str:
    return "".join(traceback.format_stack(frame, limit=4)).rstrip() if frame else ""
