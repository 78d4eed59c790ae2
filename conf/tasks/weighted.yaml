defaults:
  - _common
  - _self_

name: weighted  # each episode draws its task
weights: {}  # such as +tasks.weights.hard=3; a task that is not named weighs 1
