defaults:
  - _common
  - _self_

name: auto  # time the env, policy and learner, then pick the fastest layout
