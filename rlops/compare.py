"""`python -m rlops.compare`, the same as `rlops compare`."""

from rlops.cli.evaluation import compare as main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
