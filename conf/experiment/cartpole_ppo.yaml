# @package _global_
env:
  id: CartPole-v1
parallel:
  envs_per_worker: 8
algo:
  train_batch_size: 512
  minibatch_size: 256
  num_epochs: 10
  gamma: 0.98
  lambda_: 0.8
  lr: [[0, 0.001], [100000, 0]]
  reward_scale: 0.1
stop:
  env_steps: 99840
