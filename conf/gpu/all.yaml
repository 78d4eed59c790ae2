name: all  # learner, policy inference and env on GPUs
learner: auto  # GPU share of each learner; 0: CPU; auto: an even share
policy: auto  # GPU share of each worker's policy inference
env: auto  # GPU share of each copy of the env, or of the shared model
