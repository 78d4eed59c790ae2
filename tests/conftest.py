import os

from rlops.cluster.local import QUIET_RAY
from rlops.tracking.destination import QUIET_ENVIRONMENT

# Before any test imports Ray or MLflow.
os.environ.update(QUIET_RAY | QUIET_ENVIRONMENT)
