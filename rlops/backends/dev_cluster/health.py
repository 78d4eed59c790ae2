"""Whether a cluster's two servers answer."""

import requests

from rlops.backends.jobs_api import JobsApi
from rlops.backends.record import Record
from rlops.errors import ConfigError, Failure


def ray_nodes(record: Record) -> list[dict]:
    """The live nodes; none if Ray does not answer."""
    try:
        return JobsApi(record.address, record.token).nodes()
    except (Failure, ConfigError, ValueError, KeyError):
        return []


def mlflow_answers(record: Record) -> bool:
    # Not /health, which passes even when the server turns clients away.
    search = f"{record.mlflow}/api/2.0/mlflow/experiments/search?max_results=1"
    try:
        return requests.get(search, timeout=10).ok
    except requests.RequestException:
        return False


def healthy(record: Record) -> bool:
    return bool(ray_nodes(record)) and mlflow_answers(record)
