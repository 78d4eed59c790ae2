"""`python -m rlops.check`, the same as `rlops check`."""

from rlops.cli.check import main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
