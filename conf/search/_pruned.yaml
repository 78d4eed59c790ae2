prune_after: 0.1  # the share of a run after which a trial may be stopped early; 1: never
