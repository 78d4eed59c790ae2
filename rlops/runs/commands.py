"""How a printed command starts rlops, so that it runs as pasted."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

# Set in a job on a cluster, whose commands are pasted on its launcher's machine.
PROGRAM_VARIABLE = "RLOPS_PROGRAM"


def program() -> str:
    """Returns `rlops` if the shell finds this installation by that name, else this Python's `-m rlops`."""
    if launchers := os.environ.get(PROGRAM_VARIABLE):
        return launchers
    found, own = shutil.which("rlops"), Path(sysconfig.get_path("scripts"), "rlops")
    is_on_path = found and Path(found).resolve() == own.resolve()
    return "rlops" if is_on_path else f"{shlex.quote(sys.executable)} -m rlops"
