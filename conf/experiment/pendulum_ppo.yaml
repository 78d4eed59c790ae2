# @package _global_
env:
  id: Pendulum-v1
parallel:
  envs_per_worker: 16
algo:
  train_batch_size: 2048
  minibatch_size: 256
  num_epochs: 10
  gamma: 0.95
  lr: [[0, 0.002], [300000, 0]]
stop:
  env_steps: 299000
