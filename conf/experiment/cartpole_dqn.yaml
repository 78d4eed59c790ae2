# @package _global_
defaults:
  - override /algo: dqn

env:
  id: CartPole-v1
  # Standardised, these four numbers leave DQN unstable, even with fixed statistics.
  normalize_obs: false
policy:
  hidden: [128, 128]
  activation: relu
algo:
  n_step: 3
stop:
  env_steps: 200000
  return_mean: 475
