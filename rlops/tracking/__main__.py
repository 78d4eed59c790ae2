"""Show tracked runs, or send MLflow what a run could not: `python -m rlops.tracking --help`."""

from rlops.cli.process import run_command
from rlops.cli.tracking import main

if __name__ == "__main__":
    run_command(main)
