"""Networks, and a run's policies as plain data."""

from rlops.utils import quick_imports

with quick_imports():
    import ray.rllib  # noqa: F401
