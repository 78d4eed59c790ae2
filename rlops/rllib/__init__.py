"""Everything that imports ray.rllib."""

from rlops.common.importing import quick_imports

with quick_imports():
    import ray.rllib  # noqa: F401
