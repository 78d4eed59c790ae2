defaults:
  - _common
  - _self_

name: ppo  # proximal policy optimisation
train_batch_size: 2048  # env steps per iteration, over all workers
minibatch_size: 256  # rows per gradient step, over all learners
num_epochs: 10  # passes over each batch
lr: 0.001  # a constant, or [[env step, value], ...]
lambda_: 0.95  # of generalised advantage estimation
clip_param: 0.2  # bound on the change in an action's probability; a constant or a schedule
entropy_coeff: 0  # weight of the entropy bonus; a constant or a schedule
vf_loss_coeff: 0.5  # weight of the value loss
vf_clip_param: null  # cap on a row's squared value error; null: none (RLlib's 10 stalls on large returns)
kl_coeff: 0  # first weight of the adaptive KL penalty; 0: none
kl_target: 0.01  # the KL divergence that the penalty and adaptive_lr aim at
adaptive_lr: false  # start at lr, and after each pass move it by 1.5 times if the KL is off kl_target by 2
early_stop_kl: null  # end an update after the first pass whose mean KL is above this; null: never
recompute_advantages: false  # before each pass, with the critic as it is then
grad_clip: 0.5  # bound on the gradient's global norm; null: none
