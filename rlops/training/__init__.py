"""The Trainer, its callbacks, and the job around them."""
