"""From a command line to a Config."""

from rlops.config.building import build_config, with_overrides
from rlops.config.composition import EXPERIMENT, GROUPS, compose, group_options, split_choices
from rlops.config.overrides import parse_command_line
from rlops.config.paths import with_absolute_paths
from rlops.config.schema import Config
from rlops.config.sweeps import expand_sweep
from rlops.config.values import parse_value
from rlops.errors import Refusal

__all__ = ["expand_sweep", "help_text", "load_config", "resume_source"]

_HELP = """\
Train a policy: python -m rlops.launch [GROUP=CHOICE ...] [KEY=VALUE ...]

Groups:
{groups}

Common keys:
  env.id=CartPole-v1              a Gymnasium id
  env.target=my_env.py:MyEnv      your own class or factory; +env.kwargs.NAME=VALUE passes arguments
  parallel.workers=4              sampling processes
  parallel.envs_per_worker=32     slots in each
  algo.lr=3e-4                    and train_batch_size, minibatch_size, num_epochs, gamma, ...
  stop.env_steps=1e6              or stop.return_mean, stop.minutes; null turns one off
  seed=0  run.dir=DIR  tracking.uri=URI
  resume=RUN                      continue a run folder or an MLflow run id
  dry_run=true                    print the plan and start nothing

Options:
  -m, --multirun                  sweep, as in -m seed=0,1,2 algo.lr=1e-4,3e-4
  --config-dir DIR                add your own experiments and choices

Every key is described in docs/config.md."""


def load_config(args: list[str]) -> Config:
    line = parse_command_line(args)
    choices, settings = split_choices(line)
    return build_config(with_overrides(compose(choices, line.config_dirs), settings))


def resume_source(args: list[str]) -> str | None:
    """The run that `resume=` names: an absolute folder or an MLflow run id."""
    texts = [override.text for override in parse_command_line(args).overrides if override.key == "resume"]
    if not texts:
        return None
    if not texts[-1].strip():
        raise Refusal("resume= is empty. Give a run folder or an MLflow run id, or leave it out.")
    return with_absolute_paths({"resume": parse_value("resume", texts[-1], str)})["resume"]


def help_text() -> str:
    choices = {group: group_options(group) for group in (*GROUPS, EXPERIMENT)}
    return _HELP.format(
        groups="\n".join(f"  {group:<12}{', '.join(names)}" for group, names in choices.items())
    )
