# @package _global_
env:
  id: CartPole-v1
parallel:
  envs_per_worker: 8
algo:
  lr: [[0, 0.001], [100000, 0]]
stop:
  env_steps: 98304
