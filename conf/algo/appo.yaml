defaults:
  - _common
  - _self_

name: appo  # PPO with V-trace and a target network, which tolerates stale samples
train_batch_size: 1024  # env steps per iteration, over all workers
minibatch_size: 512  # rows per gradient step, over all learners
num_epochs: 2  # passes over each batch
lr: 0.001  # a constant, or [[env step, value], ...]
clip_param: 0.4  # bound on the change in an action's probability
entropy_coeff: 0.005  # weight of the entropy bonus; a constant or a schedule
vf_loss_coeff: 0.05  # weight of the value loss
grad_clip: 40  # bound on the gradient's global norm; null: none
