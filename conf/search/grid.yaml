defaults:
  - _common
  - _pruned
  - _self_

name: grid  # every combination
points: 3  # values taken from each interval
