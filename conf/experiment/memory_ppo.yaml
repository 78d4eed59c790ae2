# @package _global_
# An LSTM, for a small task whose observation leaves something out. Choose the task with env.id.
defaults:
  - override /policy: lstm

env:
  id: CartPole-v1
parallel:
  envs_per_worker: 8
algo:
  train_batch_size: 512
  minibatch_size: 256
  gamma: 0.98
  lambda_: 0.8
  anneal: [lr, clip_param]
stop:
  env_steps: 100000
