"""`python -m rlops.cluster`, the same as `rlops cluster`."""

from rlops.cli.cluster import main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
