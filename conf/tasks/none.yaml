defaults:
  - _common
  - _self_

name: none  # the env is never given a task
