defaults:
  - _common
  - _self_

name: single  # one Gymnasium Env per slot
example: cartpole  # runs when id and target are null: CartPole-v1
