gamma: 0.99  # discount
reward_scale: 1  # multiplies rewards for learning; reported returns stay as the env gave them
num_learners: 0  # data-parallel learner processes; 0: learn in the driver
rllib: {}  # any other AlgorithmConfig setting, such as +algo.rllib.grad_clip_by=norm
