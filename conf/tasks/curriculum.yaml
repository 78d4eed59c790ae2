defaults:
  - _common
  - _self_

name: curriculum  # move on when the current task is learned
threshold: null  # the mean return that passes a task: one number, or one per task name
window: 20  # episodes in that mean
truncate: false  # cut the episodes in flight when the task changes
