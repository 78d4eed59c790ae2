defaults:
  - _common
  - _self_

name: batched  # one object steps all of a worker's slots in one call
example: world_model  # runs when id and target are null: a network fitted to CartPole
