defaults:
  - _common
  - _replay
  - _self_

name: dqn  # deep Q-learning, for Discrete actions
train_batch_size: 128  # replayed rows per gradient step
steps_per_round: 256  # env steps, over all workers, between two bursts of updates
training_intensity: 16  # replayed rows per env step, whatever the parallelism
n_step: 3  # rewards summed before bootstrapping; at most a slot's steps per round
lr: 0.0003  # a constant, or [[env step, value], ...]
epsilon: [[0, 1.0], [15000, 0.02]]  # chance of a random action; a constant or a schedule
double_q: true  # the online network picks the next action, the target network scores it
dueling: true  # separate value and advantage heads
prioritized_alpha: 0  # replay rows by their TD error to this power, such as 0.6; 0: uniformly
prioritized_beta: 0.4  # how much of that bias the loss undoes, up to 1
target_network_update_freq: 256  # env steps between updates of the target network
tau: 1  # how far each of those moves it
grad_clip: 10  # bound on the gradient's global norm; null: none
