"""Score a saved policy: `python -m rlops.evaluate run=RUN`."""

from rlops.cli.evaluation import evaluate as main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
