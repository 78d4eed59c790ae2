"""Score several runs on the same episodes: python -m rlops.compare runs=[RUN,RUN] [KEY=VALUE ...]

  runs=[RUN,RUN,...]      run folders or MLflow run ids; those that differ only in their seed form a group
  checkpoint=last         or best, or an env step
  episodes=50             for each run
  workers=1               processes; the results do not depend on it
  seed=0                  chooses the episodes
  stochastic=false        true: sample actions, as training does
  out=DIR                 by default a new folder in runs/comparisons

All play in the first run's env unless you change it, as in env=single env.id=CartPole-v1. It also takes
task, max_steps, slots and threads, as rlops.evaluate does. See docs/evaluation.md.
"""

from rlops.backends.local import QUIET_RAY
from rlops.cli.process import run_command
from rlops.errors import ConfigError
from rlops.evaluation.options import CompareOptions, parse_options, wants_help
from rlops.evaluation.output import claim_output
from rlops.evaluation.process import prepare_process
from rlops.evaluation.subject import open_subject


def main(args: list[str]) -> int:
    if wants_help(args):
        print(__doc__)
        return 0
    options, overrides = parse_options(CompareOptions, args)
    prepare_process(QUIET_RAY, options.threads)
    subjects = [open_subject(run, options.checkpoint, overrides) for run in options.runs]
    folders = [subject.folder.path.resolve() for subject in subjects]
    for subject, folder in zip(subjects, folders, strict=True):
        if folders.count(folder) > 1:
            raise ConfigError(
                f"runs names {subject.run} twice, which would narrow the intervals. Name it once."
            )
    with claim_output(options.out, "comparisons", ["comparison.png"], *subjects) as output:
        # Only now: torch and RLlib take seconds to import.
        from rlops.evaluation.comparison import compare

        compare(options, overrides, subjects, output)
    return 0


if __name__ == "__main__":
    run_command(main)
