"""RLlib's learners, fed with columns."""

from rlops.utils import quick_imports

# The first torch optimiser would import it.
with quick_imports():
    import torch._dynamo  # noqa: F401
