"""`python -m rlops`, the same as `rlops`."""

from rlops.cli.main import run

if __name__ == "__main__":
    run()
