target: null  # your own RLModule, as pkg.module:Name or path/file.py:Name
kwargs: {}  # more entries of the module's model_config
critic_only: auto  # parts of a Dict observation that the actor never sees; auto: a `critic` group beside `policy`
