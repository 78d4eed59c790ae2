"""What every check uses: the env under test, and the report."""

import textwrap
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from rlops.config.composition import split_choices
from rlops.config.loading import load_config
from rlops.config.overrides import parse_command_line
from rlops.config.schema import Config
from rlops.config.secrets import redact_text
from rlops.envs.adapters import batched_group, slot_count
from rlops.envs.adapters.apis import adapter_class
from rlops.envs.build import EnvShard, Model, build_env, build_model, make_user_env
from rlops.envs.contract import LocalEnv, ShapeMismatch
from rlops.envs.layers import has_attribute
from rlops.envs.options import EnvNeeds
from rlops.envs.seeding import seed_globals
from rlops.errors import ConfigError, Failure, user_traceback
from rlops.plan.combinations import check_combinations
from rlops.plan.traits import counted
from rlops.sampling.random_play import Trace

_COPIES, _BATCHED_SLOTS = 4, 32


@dataclass
class CheckReport:
    """What the checks found. As text, it is the command's output."""

    facts: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """By topic, so that a fault which shows at every step is reported once."""
    notes: list[str] = field(default_factory=list)
    command: str = ""
    error: BaseException | None = None
    """The first that was caught."""

    def problem(self, topic: str, message: str) -> None:
        self.problems.setdefault(topic, message)

    @contextmanager
    def catching(self, during: str = "") -> Iterator[None]:
        """Record what the env raises, or what an adapter refuses it for, as a problem."""
        try:
            yield
        except (ConfigError, Failure) as error:
            self.error = self.error or error
            reason = (error.problem if isinstance(error, ShapeMismatch) else str(error)).removesuffix(".")
            self.problem(reason, f"{during}{reason}" + "." * ("\n" not in reason))
        except (Exception, SystemExit) as error:
            self.error = self.error or error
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


@dataclass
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
    unused: Any
    """The object that was made to find the kind. The first build takes it: some envs start only once."""
    needs: EnvNeeds = field(default_factory=EnvNeeds)

    @property
    def first_task(self) -> int | None:
        return 0 if self.config.tasks.pool else None

    @contextmanager
    def build(self, seed: int, slots: int | None = None) -> Iterator[LocalEnv]:
        shard = EnvShard(slots or self.slots, seed, device=self.device, needs=self.needs)
        first, self.unused = self.unused, None
        with closing(build_env(self.config, shard, self.model, first)) as env:
            yield env


def identify_env(config: Config, args: list[str]) -> EnvUnderTest:
    device = _device(config)
    model = build_model(config, device)
    asked = 1 if config.parallel.name == "serial" else config.parallel.envs_per_worker
    shard = EnvShard(asked or _BATCHED_SLOTS, config.seed, device=device, any_count=not asked)
    seed_globals(config.seed)
    env = make_user_env(config, shard, model, 0)
    count, found = slot_count(env), batched_group(env)
    if count is None and (adapter := adapter_class(env)):
        found = "multi_agent" if adapter.multi_agent else "single"
    is_chosen = "env" in split_choices(parse_command_line(args))[0]
    # A vector env with Dicts of observations and actions may have one agent or several.
    fits = config.env.name in ("task_switching", found) or (
        config.env.name == "batched" and count and is_chosen
    )
    name = type(env.unwrapped if has_attribute(env, "unwrapped") else env).__name__
    kind = config.env.name if fits or not found else found
    if kind != config.env.name and is_chosen:
        raise ConfigError(f"env={config.env.name} does not fit {name}. Use env={kind}, or leave it out.")
    missing = (f"env={kind}",) if kind != config.env.name else ()
    config = load_config([*args, *missing]) if missing else config
    check_combinations(config)
    slots = asked or count or _COPIES
    return EnvUnderTest(config, name, kind, count is not None, slots, device, model, missing, env)


def _device(config: Config) -> str:
    if config.gpu.env and torch.cuda.is_available():
        return "cuda"
    if config.gpu.env and config.gpu.name != "auto":
        raise ConfigError(
            f"gpu={config.gpu.name} puts the env on a GPU, and this machine has none. Use gpu=none."
        )
    return "cpu"


def same(first: Trace, second: Trace) -> bool:
    return all(
        torch.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True)
        for one, other in zip(first, second, strict=True)
    )


def of_slot(trace: Trace, slot: int) -> Trace:
    return [step[slot] for step in trace]
