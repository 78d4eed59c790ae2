"""The algorithms: for each, its settings, its loss and the order of its updates."""
