"""The algorithms, and the RLlib learners that run them."""
