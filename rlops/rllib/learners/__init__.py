"""RLlib's learners, fed with columns."""

from rlops.rllib import import_quickly

# The first torch optimiser would import it.
import_quickly("torch._dynamo")
