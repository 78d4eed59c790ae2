name: env  # the env and its network on a GPU
learner: 0  # GPU share of each learner; 0: CPU; auto: an even share
policy: 0  # GPU share of each worker's policy inference
env: auto  # GPU share of each copy of the env, or of the shared model
