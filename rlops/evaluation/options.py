"""The keys of the evaluate, compare and export commands, and which config keys they take besides."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from rlops.config.loading import parse_arguments
from rlops.config.overrides import parse_command_line, parse_value
from rlops.config.types import Count, Whole, section
from rlops.errors import ConfigError

MAX_STEPS = 100_000
FORMATS = {"onnx": "policy.onnx", "mlflow": "mlflow_model", "rllib": "rllib_module"}

T = TypeVar("T")
Text = Annotated[str, Field(min_length=1)]


@section
class Playing:
    checkpoint: Literal["last", "best"] | Whole = "last"
    episodes: Count = 50
    workers: Count = 1
    threads: Count = 1
    slots: Count | None = None
    seed: Whole = 0
    stochastic: bool = False
    task: str | None = None
    max_steps: Count = MAX_STEPS
    out: Text | None = None


@section
class EvaluateOptions(Playing):
    run: Text
    hook: Text | None = None
    video: bool | Whole = False


@section
class CompareOptions(Playing):
    runs: Annotated[list[Text], Field(min_length=2)]


@section
class ExportOptions:
    run: Text
    checkpoint: Literal["last", "best"] | Whole = "last"
    out: Text | None = None
    formats: Annotated[list[Literal["onnx", "mlflow", "rllib"]], Field(min_length=1)] | None = None
    register: Text | None = None


_ALWAYS = ("tracking.*", "run.name", "policy.target", "policies.*.network.target")
_ENV = ("env", "env.*", "tasks", "tasks.pool", "tasks.pool.*")
_READS = {
    EvaluateOptions: (*_ALWAYS, *_ENV, "cluster", "cluster.*"),
    CompareOptions: (*_ALWAYS, *_ENV),
    ExportOptions: _ALWAYS,
}
_NEVER = ("env.normalize_obs", "env.model.host", "env.model.max_wait_ms")
_INSTEAD = {"parallel.workers": "workers=", "parallel.envs_per_worker": "slots=", "run.dir": "out="}


def wants_help(args: Sequence[str]) -> bool:
    return "-h" in args or "--help" in args


def parse_options(cls: type[T], args: Sequence[str]) -> tuple[T, list[str]]:
    """The command's own keys, and the overrides of the run's config."""
    options, overrides = parse_arguments(cls, args)
    for override in parse_command_line(overrides).overrides:
        key = override.key
        if key in _NEVER or not any(fnmatchcase(key, pattern) for pattern in _READS[cls]):
            remedy = f"Use {_INSTEAD[key]}." if key in _INSTEAD else "Leave it out; --help lists the keys."
            raise ConfigError(f"{key} would be ignored by this command. {remedy}")
        if key == "tasks" and override.text not in ("none", "round_robin"):
            raise ConfigError(
                f"{override}: every task gets an equal share here. Use tasks=round_robin, or task=NAME."
            )
    return options, overrides


def given(overrides: Sequence[str], key: str) -> str | None:
    """The text that the command line gives a key, for what is needed before the run's config is open."""
    texts = [each.text for each in parse_command_line(overrides).overrides if each.key == key]
    return parse_value(key, texts[-1], str | None) if texts else None
