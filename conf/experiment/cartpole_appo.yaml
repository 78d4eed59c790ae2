# @package _global_
defaults:
  - override /algo: appo

env:
  id: CartPole-v1
parallel:
  envs_per_worker: 16
stop:
  env_steps: 500000
  return_mean: 475
