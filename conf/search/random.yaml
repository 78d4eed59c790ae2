defaults:
  - _common
  - _pruned
  - _self_

name: random  # values drawn independently
trials: 20  # configs to try
