"""What `python -m MODULE ARGS` and `python SCRIPT ARGS` do, as a `main` that tests.commands can fork."""

import os
import runpy
import sys


def main(args):
    sys.path.insert(0, os.getcwd())
    if args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = args
        runpy.run_path(args[0], run_name="__main__")
    return 0
