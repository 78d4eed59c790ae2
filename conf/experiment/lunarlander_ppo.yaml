# @package _global_
# Needs Box2D, which the `bench` extra installs.
env:
  id: LunarLander-v3
parallel:
  envs_per_worker: 16
algo:
  train_batch_size: 4096
  minibatch_size: 256
  num_epochs: 10
  gamma: 0.998
  lambda_: 0.97
  entropy_coeff: 0.002
  lr: [[0, 0.0015], [500000, 0]]
stop:
  env_steps: 499712
