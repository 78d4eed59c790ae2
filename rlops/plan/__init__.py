"""Which process does what, as a pure function of config and capacity."""
