defaults:
  - _common
  - _self_
  - override /tasks@_global_.tasks: round_robin

name: task_switching  # an env of any kind that takes tasks
example: chain  # runs when id and target are null: a chain walk whose prize is the task
