"""What every check uses: the env under test, repeatable random actions, and the report."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from torch import Tensor

from rlops.config.composition import split_choices
from rlops.config.loading import load_config
from rlops.config.overrides import parse_command_line
from rlops.config.schema import Config
from rlops.config.secrets import redact_text
from rlops.envs.adapters.apis import adapter_class
from rlops.envs.batched import BatchedEnv, BatchedMultiAgentEnv
from rlops.envs.build import EnvShard, Model, build_env, build_model, make_user_env
from rlops.envs.contract import LocalEnv, slot_seeds
from rlops.errors import ConfigError, Failure, user_traceback
from rlops.plan.combinations import check_combinations
from rlops.plan.traits import counted
from rlops.sampling.policy import Decision, PolicyInput
from rlops.sampling.sampler import EnvStep, EnvStepper

_COPIES, _BATCHED_SLOTS = 4, 32

Trace = list[Tensor]
"""One `RandomRunner.snapshot` per step."""


@dataclass
class CheckReport:
    """What the checks found. As text, it is the command's output."""

    facts: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """By topic, so that a fault which shows at every step is reported once."""
    notes: list[str] = field(default_factory=list)
    command: str = ""
    raised: bool = False

    def problem(self, topic: str, message: str) -> None:
        self.problems.setdefault(topic, message)

    @contextmanager
    def catching(self, during: str = "") -> Iterator[None]:
        """Record what the env raises, or what an adapter refuses it for, as a problem."""
        try:
            yield
        except (ConfigError, Failure) as error:
            self.raised = True
            reason = str(error).partition("; `python -m rlops.check`")[0].removesuffix(".")
            self.problem(reason, f"{during}{reason}" + "." * ("\n" not in reason))
        except (Exception, SystemExit) as error:
            self.raised = True
            self.problem(repr(error), f"{during}The env raised:\n{user_traceback(error)}")

    def __str__(self) -> str:
        lines = [f"{name:<8}{fact}" for name, fact in self.facts.items()]
        for label, messages in (("Note", self.notes), ("Problem", self.problems.values())):
            lines += [f"\n{label}: {textwrap.indent(message, '  ').lstrip()}" for message in messages]
        if self.problems:
            lines.append(f"\n{counted(len(self.problems), 'problem')} found.")
        else:
            lines.append(f"\nNo problems found. Train it with:\n  {self.command}")
        return redact_text("\n".join(lines))


@dataclass(frozen=True)
class EnvUnderTest:
    """The user's env: which kind it is, and how to build it afresh."""

    config: Config
    name: str
    kind: str
    """The choice of the env group that runs it."""
    batched: bool
    slots: int
    device: str
    model: Model | None
    missing: tuple[str, ...]
    """Settings that the launcher needs, and that the command line left out."""

    @property
    def first_task(self) -> int | None:
        return 0 if self.config.tasks.pool else None

    @contextmanager
    def build(self, seed: int, slots: int | None = None) -> Iterator[LocalEnv]:
        shard = EnvShard(slots or self.slots, seed, device=self.device)
        with closing(build_env(self.config, shard, self.model)) as env:
            yield env


def identify_env(config: Config, args: list[str]) -> EnvUnderTest:
    device = _device(config)
    model = build_model(config, device)
    asked = config.parallel.envs_per_worker
    offered = asked or config.env.kwargs.get("num_envs") or _BATCHED_SLOTS
    env = make_user_env(config, EnvShard(offered, config.seed, device=device), model, 0)
    batched = isinstance(env, BatchedEnv | BatchedMultiAgentEnv | VectorEnv)
    name, kind = type(getattr(env, "unwrapped", env)).__name__, _kind(env) or config.env.name
    slots = asked or (getattr(env, "num_envs", offered) if batched else _COPIES)
    # An env that cannot close is found out later, where that is reported.
    with suppress(Exception):
        env.close()
    missing = []
    if config.env.name == "task_switching":
        kind = config.env.name
    elif kind != config.env.name:
        if "env" in split_choices(parse_command_line(args))[0]:
            raise ConfigError(f"env={config.env.name} does not fit {name}. Use env={kind}, or leave it out.")
        missing.append(f"env={kind}")
    if batched and not asked and slots != _BATCHED_SLOTS:
        missing.append(f"parallel.envs_per_worker={slots}")
    config = load_config([*args, *missing]) if missing else config
    check_combinations(config)
    return EnvUnderTest(config, name, kind, batched, slots, device, model, tuple(missing))


def _kind(env: Any) -> str | None:
    if isinstance(env, VectorEnv):
        by_agent = isinstance(getattr(env, "single_action_space", None), spaces.Dict)
        return "multi_agent" if by_agent else "batched"
    if isinstance(env, BatchedEnv | BatchedMultiAgentEnv):
        return "batched" if isinstance(env, BatchedEnv) else "multi_agent"
    adapter = adapter_class(env)
    return None if adapter is None else "multi_agent" if adapter.multi_agent else "single"


def _device(config: Config) -> str:
    if config.gpu.env and torch.cuda.is_available():
        return "cuda"
    if config.gpu.env and config.gpu.name != "auto":
        raise ConfigError(
            f"gpu={config.gpu.name} puts the env on a GPU, and this machine has none. Use gpu=none."
        )
    return "cpu"


class RandomRunner:
    """Takes random legal actions in an env, through the stepping loop that training uses.

    A slot's actions depend only on its entry in `action_seeds`, and on what is legal.
    """

    def __init__(self, env: LocalEnv, task: int | None, action_seeds: Sequence[int] | None = None) -> None:
        self.env = env
        self.stepper = EnvStepper(env)
        self._task = task
        self._action_seeds = action_seeds or range(env.slots)

    def restart(self, seed: int) -> None:
        self._generators = [np.random.default_rng(each) for each in self._action_seeds]
        self.stepper.restart(slot_seeds(seed, 0, self.env.slots), self._tasks(self.env.slots))
        # A restart leaves the previous step's results in the frame.
        for result in (self.env.frame.reward, self.env.frame.terminated, self.env.frame.truncated):
            result.zero_()

    def reset(self, slots: np.ndarray) -> None:
        self.stepper.reset(slots, self._tasks(len(slots)))

    def steps(self, count: int, reset: Callable[[np.ndarray], None] | None = None) -> Iterator[EnvStep]:
        return self.stepper.run(self, count, reset or self.reset)

    def trace(self, seed: int, steps: int) -> Trace:
        self.restart(seed)
        return [self.snapshot(), *(self.snapshot() for _ in self.steps(steps))]

    def snapshot(self) -> Tensor:
        """[N, columns]: every agent's observation and reward, and last whether the episode has ended."""
        frame = self.env.frame
        observing = frame.active | frame.terminated | frame.truncated
        observations = [
            obs[:, : agent.observation.size].float().where(valid[:, None], 0)
            for agent, obs, valid in zip(self.env.agents, frame.obs, observing, strict=True)
        ]
        return torch.cat([*observations, frame.reward.T, frame.done[:, None]], dim=1).cpu()

    def observe(self) -> list[PolicyInput]:
        return []

    def act(self, inputs: list[PolicyInput]) -> tuple[list[Tensor], list[Tensor | None], list[Decision]]:
        return [self._choose(agent) for agent in range(len(self.env.agents))], [], []

    def _tasks(self, count: int) -> np.ndarray | None:
        return None if self._task is None else np.full(count, self._task)

    def _choose(self, agent: int) -> Tensor:
        codec, mask = self.env.agents[agent].action, self.env.frame.mask[agent]
        width = sum(codec.choices) or (codec.policy_space.shape or (1,))[0]
        draws = np.stack([each.random(width, np.float32) for each in self._generators])
        noise = torch.as_tensor(draws, device=mask.device)
        if not codec.choices:
            return noise * 2 - 1
        picks = [part.argmax(dim=1) for part in (noise + mask).split(codec.choices, dim=1)]
        return torch.stack(picks, dim=1).reshape(-1, *(codec.policy_space.shape or ()))


def same(first: Trace, second: Trace) -> bool:
    return all(
        torch.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True)
        for one, other in zip(first, second, strict=True)
    )


def of_slot(trace: Trace, slot: int) -> Trace:
    return [step[slot] for step in trace]
