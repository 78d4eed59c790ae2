defaults:
  - _common
  - _self_

name: phases  # all workers move to the next task together
steps: 50000  # env steps in a phase: one number, or one per task name
repeat: false  # start over after the last task; false: stay on it
truncate: true  # cut the episodes in flight, so that no batch mixes two phases
