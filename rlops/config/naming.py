"""What to call a run and its env."""

import re

from rlops.config.schema import Config, EnvConfig
from rlops.config.secrets import redact_text

# Words that many envs' factories and files share, as in raw_env, makeEnv and envs/core.py.
_GENERIC = re.compile(
    r"(_|envs?|environments?|raw|parallel|vec(tor)?|make|create|creator|build|get|fn|factory|function"
    r"|gym(nasium)?|core|main|init|py|object)*",
    re.IGNORECASE,
)
# The arguments by which a library's one factory chooses among its envs.
_CHOOSERS = ("id", "env_id", "task_id", "scenario", "env_name")


def env_name(env: EnvConfig) -> str:
    """The first of these that tells the env: its class or factory, the argument that picks it, its module."""
    if not env.target:
        return str(env.id or env.example)
    source, _, name = env.target.rpartition(":")
    chosen = [redact_text(env.kwargs[key]) for key in _CHOOSERS if isinstance(env.kwargs.get(key), str)]
    candidates = [name, *chosen, *reversed(re.findall(r"[\w-]+", source))]
    return next((each for each in candidates if not _GENERIC.fullmatch(each)), name)


def run_name(config: Config) -> str:
    return config.run.name or f"{env_name(config.env)}-{config.algo.name}"
