defaults:
  - _common
  - _self_

name: mlp  # dense layers
hidden: [64, 64]  # their widths
activation: tanh  # tanh, relu, elu or silu
