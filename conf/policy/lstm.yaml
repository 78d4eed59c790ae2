defaults:
  - _common
  - _self_

name: lstm  # dense layers, then an LSTM whose state is kept per slot
hidden: [64]  # widths of the dense layers
activation: tanh  # tanh, relu, elu or silu
cell_size: 64  # width of the LSTM
max_seq_len: 16  # decisions that a gradient reaches back through
