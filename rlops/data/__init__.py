"""Where batches come from: fresh rollouts, or a replay buffer."""
