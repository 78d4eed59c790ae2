# @package _global_
defaults:
  - override /algo: dqn

env:
  id: CartPole-v1
policy:
  hidden: [128, 128]
  activation: relu
stop:
  env_steps: 200000
  return_mean: 475
