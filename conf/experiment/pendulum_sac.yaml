# @package _global_
defaults:
  - override /algo: sac

env:
  id: Pendulum-v1
parallel:
  envs_per_worker: 4
policy:
  activation: relu
algo:
  train_batch_size: 256
  training_intensity: 128
  lr: 0.003
  gamma: 0.98
  tau: 0.01
stop:
  env_steps: 19968
