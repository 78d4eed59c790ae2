"""Is my env sound, and how fast is it? `python -m rlops.check env.target=my_env.py:MyEnv`."""

from rlops.cli.check import main
from rlops.cli.process import run_command

if __name__ == "__main__":
    run_command(main)
