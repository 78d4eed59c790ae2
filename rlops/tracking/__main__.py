"""`python -m rlops.tracking`, the same as `rlops tracking`."""

from rlops.cli.process import run_command
from rlops.cli.tracking import main

if __name__ == "__main__":
    run_command(main)
