# @package _global_
# Any MiniGrid task with one fixed mission, chosen with env.id. Needs the `minigrid` extra.
env:
  id: MiniGrid-DoorKey-5x5-v0
  wrappers:
    - _target_: minigrid.wrappers.ImgObsWrapper
  # The bytes of this "image" are small codes for objects, colours and states.
  normalize_obs: true
parallel:
  envs_per_worker: 8
algo:
  train_batch_size: 1024
  minibatch_size: 64
  lr: 0.0005
  # At a constant rate, a policy that has solved its task now and then loses it again.
  anneal: [lr]
stop:
  env_steps: 100000
