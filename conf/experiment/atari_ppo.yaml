# @package _global_
# Any Atari game, chosen with env.id=NAMENoFrameskip-v4. Needs the `atari` extra.
defaults:
  - override /policy: cnn

env:
  id: PongNoFrameskip-v4
  wrappers:
    - _target_: gymnasium.wrappers.AtariPreprocessing
    - {_target_: gymnasium.wrappers.ClipReward, min_reward: -1, max_reward: 1}
  frame_stack: 4
parallel:
  envs_per_worker: 8
policy:
  filters: [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
  hidden: [512]
algo:
  train_batch_size: 1024
  num_epochs: 4
  lr: 0.00025
  clip_param: 0.1
  anneal: [lr, clip_param]
  entropy_coeff: 0.01
stop:
  env_steps: 10000000
