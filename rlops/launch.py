"""`python -m rlops.launch`, the same as `rlops launch`."""

from rlops.cli.launch import main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
