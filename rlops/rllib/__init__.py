"""The bridge to RLlib's Learner, callbacks and stock runners. A default run does not import it."""
