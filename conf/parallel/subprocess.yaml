defaults:
  - _common
  - _self_

name: subprocess  # a worker's slots step at once in child processes, through shared memory
