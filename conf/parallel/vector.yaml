defaults:
  - _common
  - _self_

name: vector  # one process steps its slots in turn, or all at once if the env is batched
