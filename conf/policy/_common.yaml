target: null  # your own RLModule, as pkg.module:Name or path/file.py:Name
kwargs: {}  # more entries of the module's model_config
