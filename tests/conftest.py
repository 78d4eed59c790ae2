import os

from rlops.cluster.local import QUIET_RAY
from rlops.tracking.destination import QUIET_ENVIRONMENT

# Before any test imports Ray or MLflow.
os.environ.update(QUIET_RAY | QUIET_ENVIRONMENT)
# Test workers share the cores, where torch's threads would spin against each other.
os.environ["OMP_NUM_THREADS"] = "1"
