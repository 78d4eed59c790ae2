defaults:
  - _common
  - _self_

name: pbt  # population-based training: the worst go on from the weights of the best, with changed settings
trials: 8  # the size of the population
generations: 6  # the parts into which stop.env_steps is divided
finalists: 1  # how many of the best schedules are run again on fresh seeds
