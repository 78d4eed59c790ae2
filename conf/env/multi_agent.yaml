defaults:
  - _common
  - _self_

name: multi_agent  # worlds of several agents, as copies or as one batched object
example: red_blue  # runs when id and target are null: a batched game of tag
