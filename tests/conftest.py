import os
import signal

from rlops.cluster.local import QUIET_RAY
from rlops.tracking.destination import QUIET_ENVIRONMENT

# Before any test imports Ray or MLflow.
os.environ.update(QUIET_RAY | QUIET_ENVIRONMENT)
# Test workers share the cores, where torch's threads would spin against each other.
os.environ["OMP_NUM_THREADS"] = "1"
# nohup and a shell's background jobs ignore these, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
