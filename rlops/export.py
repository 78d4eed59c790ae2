"""`python -m rlops.export`, the same as `rlops export`."""

from rlops.cli.evaluation import export as main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
