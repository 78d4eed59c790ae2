"""Write a saved policy as files that need no rlops: `python -m rlops.export run=RUN`."""

from rlops.cli.evaluation import export as main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
