defaults:
  - _common
  - _self_

name: local  # this machine, with a private Ray if the plan needs one
