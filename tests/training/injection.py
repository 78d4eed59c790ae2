"""Does the fault that `fault.json`, in the working folder, orders. Only the standard library is needed."""

import errno
import json
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

ORDER = Path("fault.json")
_calls = Counter()


def strike(phase):
    """At this process's `at`-th call for the ordered phase, and once in all."""
    _calls[phase] += 1
    try:
        order = json.loads(ORDER.read_bytes())
        if order["phase"] != phase or _calls[phase] < order["at"]:
            return
        ORDER.unlink()
    except FileNotFoundError:
        return
    if order["fault"] == "raise":
        raise OSError(errno.EIO, "an injected fault")
    if order["fault"] == "exit":
        sys.exit(0)
    if order["fault"] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1000)


def strike_at_files(phase, folder, may_strike=lambda: True):
    """Each time that this process opens, makes, renames or removes something in a folder of that name."""

    def hook(event, arguments):
        is_file_event = event in ("open", "os.mkdir", "os.rename", "shutil.rmtree", "shutil.copyfile")
        if is_file_event and f"/{folder}" in str(arguments[:2]) and may_strike():
            strike(phase)

    sys.addaudithook(hook)
