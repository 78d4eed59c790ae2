defaults:
  - _common
  - _pruned
  - _self_

name: tpe  # Optuna's TPE, which draws near the best so far
trials: 20  # configs to try
