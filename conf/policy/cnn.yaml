defaults:
  - _common
  - _self_

name: cnn  # convolutions, then dense layers, for images
filters: [[16, 4, 2], [32, 4, 2], [32, 3, 2]]  # [channels, kernel, stride] of each convolution
hidden: [256]  # widths of the dense layers
activation: relu  # tanh, relu, elu or silu
