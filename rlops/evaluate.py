"""Score a saved policy: python -m rlops.evaluate run=RUN [KEY=VALUE ...]

  run=RUN                 a run folder or an MLflow run id
  checkpoint=last         or best, or an env step
  episodes=50             exactly this many
  workers=1               processes; the results do not depend on it, and 1 plays in this one
  seed=0                  chooses the episodes
  stochastic=false        true: sample actions, as training does
  hook=pkg.module:fn      or path/file.py:fn; called as fn(env, step) after every step
  video=false             true, or how many episodes to film
  task=NAME               play one task; by default each gets an equal share
  max_steps=100000        cut off an episode that has not ended
  slots=N                 episodes that a worker plays side by side; by default it follows `episodes`
  threads=1               torch threads in each worker
  out=DIR                 by default a new folder in runs/evaluations

The env is the run's own unless you change it, as in env=single env.id=CartPole-v1. It also takes
env.*, tasks.pool.*, policy.target, tracking.*, run.name, and cluster=ray. See docs/evaluation.md.
"""

from dataclasses import replace

from rlops.backends.local import QUIET_RAY
from rlops.cli.process import run_command
from rlops.config.overrides import parse_command_line
from rlops.config.targets import require_file, split_target
from rlops.errors import ConfigError
from rlops.evaluation.options import EvaluateOptions, given, parse_options, wants_help
from rlops.evaluation.output import claim_output
from rlops.evaluation.process import prepare_process
from rlops.evaluation.subject import open_subject

_FILES = ("steps.parquet", "returns.png", "hook.png", "episode-0.gif")


def main(args: list[str]) -> int:
    if wants_help(args):
        print(__doc__)
        return 0
    options, overrides = parse_options(EvaluateOptions, args)
    if options.hook and split_target(options.hook, "hook")[0].endswith(".py"):
        require_file(options.hook, "hook")
    if given(overrides, "cluster") not in (None, "local"):
        return _submit(options, overrides, args)
    for override in parse_command_line(overrides).overrides:
        if override.key.startswith("cluster."):
            raise ConfigError(
                f"{override.key} would be ignored on this machine. Add cluster=ray, or leave it out."
            )
    prepare_process(QUIET_RAY, options.threads)
    subject = open_subject(options.run, options.checkpoint, overrides)
    with claim_output(options.out, "evaluations", _FILES, subject) as output:
        # Only now: torch and RLlib take seconds to import.
        from rlops.evaluation.scoring import evaluate

        evaluate(options, overrides, subject, output)
    return 0


def _submit(options: EvaluateOptions, overrides: list[str], args: list[str]) -> int:
    from rlops.backends import ray_jobs
    from rlops.config.loading import load_config
    from rlops.config.stored import load_saved_config
    from rlops.tracking.fetch import open_run, run_id_of

    if options.out:
        raise ConfigError(f"out={options.out}: a cluster leaves its results in MLflow. Leave it out.")
    here = [str(each) for each in parse_command_line(overrides).overrides if _stays_here(each.key)]
    uri = ray_jobs.route(load_config(here)).launcher
    folder = open_run(options.run, uri, checkpoints=False)
    if (run_id := run_id_of(folder)) is None:
        raise ConfigError(
            f"run={options.run} is not in MLflow, where the cluster would read it. Evaluate it here."
        )
    config = load_saved_config(folder.config, overrides, needs=())
    config = replace(config, tracking=replace(config.tracking, uri=given(overrides, "tracking.uri")))
    named = {
        "hook": options.hook,
        "env.target": config.env.target,
        "env.model.target": config.env.model.target,
        "policy.target": config.policy.target,
        **{
            f"policies.{name}.network.target": each.network.get("target")
            for name, each in config.policies.items()
        },
    }
    targets = {key: target for key, target in named.items() if target}
    sent = [
        str(each)
        for each in parse_command_line(args).overrides
        if not _stays_here(each.key) and each.key not in ("run", *targets)
    ]
    cpus = options.workers * options.threads
    return ray_jobs.submit_command("rlops.evaluate", [f"run={run_id}", *sent], config, targets, cpus)


def _stays_here(key: str) -> bool:
    return key == "tracking.uri" or key.partition(".")[0] == "cluster"


if __name__ == "__main__":
    run_command(main)
