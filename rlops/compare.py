"""Score several runs on the same episodes: `python -m rlops.compare runs=[RUN,RUN]`."""

from rlops.cli.evaluation import compare as main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
