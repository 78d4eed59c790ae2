"""RLlib's learners, fed with columns."""
