# @package _global_
# Any MuJoCo task, chosen with env.id. Needs the `mujoco` extra.
defaults:
  - override /algo: sac

env:
  id: Hopper-v5
parallel:
  envs_per_worker: 4
policy:
  hidden: [256, 256]
  activation: relu
algo:
  n_step: 3
  initial_alpha: 0.2
  num_steps_sampled_before_learning_starts: 5000
  replay_capacity: 1000000
stop:
  env_steps: 100000
