# @package _global_
env:
  id: Acrobot-v1
parallel:
  envs_per_worker: 32
algo:
  train_batch_size: 4096
  minibatch_size: 512
  num_epochs: 4
  lambda_: 0.94
  lr: [[0, 0.002], [300000, 0]]
stop:
  env_steps: 299008
