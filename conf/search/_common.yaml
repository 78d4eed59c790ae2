finalists: 3  # how many of the best are run again on fresh seeds
fresh_seeds: 5  # runs of each finalist, and of the starting config; 0: none, and no verdict
