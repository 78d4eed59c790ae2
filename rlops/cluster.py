"""Start and stop a cluster, and look after its jobs: `python -m rlops.cluster --help`."""

from rlops.cli.cluster import main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
