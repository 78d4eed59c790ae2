target: null  # your own RLModule, as pkg.module:Name or path/file.py:Name
kwargs: {}  # more entries of the module's model_config
critic_only: auto  # parts of a Dict observation that the actor never sees; auto: those named critic or privileged
images: auto  # parts of a Dict observation that a CNN reads; []: nothing is an image; auto: by shape and bounds
critic: auto  # separate; shared with the actor up to the last layer; central, on the global state; auto: shared if there is an image
layer_norm: false  # after each dense layer
initial_std: null  # the first spread of continuous actions, where the bounds are -1 and 1; null: 1
architecture: auto  # rllib: RLlib's default shapes for images and SAC's critics; auto: the usual, smaller ones
