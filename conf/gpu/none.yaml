name: none  # everything on the CPU
learner: 0  # GPU share of each learner; 0: CPU; auto: an even share
policy: 0  # GPU share of each worker's policy inference
env: 0  # GPU share of each copy of the env, or of the shared model
