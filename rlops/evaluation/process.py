"""What a command sets up in its own process, before numpy, torch and Ray are imported."""

import logging
import os
import signal
import warnings
from collections.abc import Mapping
from types import FrameType


def prepare_process(environment: Mapping[str, str], threads: int = 1) -> None:
    # Sums come out differently on another number of threads, so it must not follow the workers or the cores.
    os.environ.update(environment, OMP_NUM_THREADS=str(threads))
    warnings.filterwarnings("ignore", module=r"ray\.")
    quiet_rllib()
    signal.signal(signal.SIGTERM, _terminate)


def quiet_rllib() -> None:
    """RLlib warns of its own deprecated call whenever it builds a module."""
    logging.getLogger("ray._common.deprecation").addFilter(_is_not_about_modules)


def _is_not_about_modules(record: logging.LogRecord) -> bool:
    return "RLModule(config=" not in record.getMessage()


def _terminate(number: int, _: FrameType | None) -> None:
    raise SystemExit(128 + number)
