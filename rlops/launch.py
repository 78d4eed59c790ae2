"""Train: `python -m rlops.launch env=batched parallel=workers`."""

from rlops.cluster.launcher import main
from rlops.errors import run_command

if __name__ == "__main__":
    run_command(main)
