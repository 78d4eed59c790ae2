"""What runs an algorithm: minibatches, the gradient step, compiling, sums over learners, and its state."""
