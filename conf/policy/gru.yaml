defaults:
  - _common
  - _self_

name: gru  # dense layers, then a GRU whose state is kept per slot
hidden: [64]  # widths of the dense layers
activation: tanh  # tanh, relu, elu or silu
cell_size: 64  # width of the GRU
max_seq_len: 16  # decisions that a gradient reaches back through
