defaults:
  - _common
  - _self_

name: remote_envs  # a worker's slots step at once in Ray actors, on any node
