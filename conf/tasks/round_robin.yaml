defaults:
  - _common
  - _self_

name: round_robin  # each slot takes the next task at each episode
