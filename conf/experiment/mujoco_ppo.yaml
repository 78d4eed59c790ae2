# @package _global_
# Any MuJoCo task, chosen with env.id. Needs the `mujoco` extra.
env:
  id: Hopper-v5
parallel:
  envs_per_worker: 8
policy:
  initial_std: 0.6
algo:
  minibatch_size: 64
  lr: 0.0003
  anneal: [lr]
  vf_loss_coeff: 0.25
  recompute_advantages: true
stop:
  env_steps: 1000000
