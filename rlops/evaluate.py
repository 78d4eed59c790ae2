"""`python -m rlops.evaluate`, the same as `rlops evaluate`."""

from rlops.cli.evaluation import evaluate as main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
