"""Train: `python -m rlops.launch env=batched parallel=workers`."""

from rlops.cli.launch import main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
