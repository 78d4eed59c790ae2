"""The env checker's command."""

from rlops.config.loading import load_config
from rlops.config.overrides import parse_command_line
from rlops.errors import EXIT_FAILED, ConfigError
from rlops.runs.output import SecretMasker, guard_output

_HELP = """\
Try an env without Ray: rlops check env.target=my_env.py:MyEnv [KEY=VALUE ...]

It plays at random, says what is wrong and how to fix it, and times a step.
It takes the launcher's settings, such as:
  env.id=CartPole-v1              a Gymnasium id, in place of env.target
  +env.kwargs.NAME=VALUE          an argument of the env
  env.model.target=my_env.py:Net  the env's network
  env=batched                     the env's kind; left out, it is found
  parallel.envs_per_worker=64     how many slots to try
  tasks=round_robin +tasks.pool.NAME.PARAM=VALUE

Exit codes: 0 sound, 1 problems found, 2 bad input."""


def main(args: list[str]) -> int:
    if {"-h", "--help"} & set(args):
        print(_HELP)
        return 0
    line = parse_command_line(args)
    if line.sweep:
        raise ConfigError("-m sweeps training runs only. Check one env at a time.")
    if any(override.key == "resume" for override in line.overrides):
        raise ConfigError("resume= continues training. Name the env to check with env.target or env.id.")
    config = load_config(args)
    guard_output(SecretMasker(config))
    # Only now: torch takes seconds to import.
    from rlops.evaluation.checker import check_env

    report = check_env(config, args)
    print(report)
    return EXIT_FAILED if report.problems else 0
