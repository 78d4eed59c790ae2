"""From the command line to a job on the chosen target."""

from dataclasses import replace

from rlops.backends.local import QUIET_RAY, local_capacity
from rlops.cli.show_config import describe, split_show_options
from rlops.config.composition import EXPERIMENT, GROUPS, group_options
from rlops.config.loading import load_config, resume_source
from rlops.config.overrides import Arguments, parse_command_line
from rlops.config.resume import config_for_resume
from rlops.config.schema import Config
from rlops.errors import ConfigError
from rlops.plan.describe import describe_plan
from rlops.plan.model import described_capacity
from rlops.plan.planner import make_plan
from rlops.runs.output import SecretMasker, safe_output
from rlops.utils import temporary_environment

_HELP = """\
Train a policy: rlops launch [GROUP=CHOICE ...] [KEY=VALUE ...]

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
  resume=RUN                      continue a run or a search: a folder or an MLflow run id
  dry_run=true                    print the plan and start nothing

Options:
  -m, --multirun                  sweep, as in -m seed=0,1,2 algo.lr=1e-4,3e-4
  -m search=tpe                   search the algorithm's own ranges, or yours: algo.lr='interval(1e-4,1e-3)'
  --config-dir DIR                add your own experiments and choices
  --config-name NAME              start from NAME.yaml in that folder
  --cfg job [--resolve]           print the config and start nothing; --package KEY prints one part
  --info                          print the files that the config comes from

Every key is described in docs/config.md."""


def main(args: list[str]) -> int:
    if {"-h", "--help"} & set(args):
        print(help_text())
        return 0
    show, args = split_show_options(args)
    line = parse_command_line(args)
    if show:
        from rlops.search.ranges import with_values
        from rlops.search.study import is_search, sweep_settings

        jobs = [line]
        if line.sweep:
            jobs = [with_values(line, each) for each in ([{}] if is_search(line) else sweep_settings(line))]
        print("\n---\n".join(describe(show, job, config_for) for job in jobs))
        return 0
    config = None if line.sweep else config_for(line)
    if config and not config.search.is_on:
        return launch(config)
    from rlops.cli.search import launch_study
    from rlops.search.study import study_for

    return launch_study(study_for(line, config_for, config), launch)


def help_text() -> str:
    groups = (f"  {group:<12}{', '.join(group_options(group))}" for group in (*GROUPS, EXPERIMENT))
    return _HELP.format(groups="\n".join(groups))


def config_for(args: Arguments) -> Config:
    """Returns the config of a new run, or of the run that `resume=` names."""
    source = resume_source(args)
    if source is None:
        return load_config(args)
    from rlops.tracking.destination import without_credentials
    from rlops.tracking.fetch import open_run, would_get_credentials
    from rlops.tracking.tracker import uri_for

    uri = parse_command_line(args).text_of("tracking.uri")
    folder = open_run(source, uri, checkpoints=False)
    config = config_for_resume(folder.config, args)
    if not uri and would_get_credentials(folder, store := uri_for(folder, config.tracking.uri)):
        raise ConfigError(
            f"The run is tracked at {without_credentials(store)}, which would get the MLflow login in your "
            "environment variables. Name the store to use, that one or another, with tracking.uri."
        )
    return replace(config, resume=source)


def launch(config: Config) -> int:
    if config.cluster.is_remote:
        from rlops.cli.cluster import run_remote

        return run_remote(config)
    if config.dry_run:
        from rlops.training.dry_run import check_launch

        plan = make_plan(config, described_capacity(config) or local_capacity(config))
        # The user's code may import Ray, or print a secret.
        with temporary_environment(QUIET_RAY), safe_output(SecretMasker(config)):
            check_launch(config, plan)
        print(describe_plan(config, plan))
        return 0
    if config.cluster.nodes:
        raise ConfigError(
            "cluster.nodes describes a cluster, and cluster=local runs here. Add dry_run=true, or drop it."
        )
    from rlops.cli.train import run_local

    return run_local(config)
