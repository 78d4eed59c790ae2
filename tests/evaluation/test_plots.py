import numpy as np

from rlops.evaluation.plots import band_over_runs


def test_a_band_covers_the_steps_that_every_seed_has():
    runs = [np.array([[0.0, 10], [0, 10]]), np.array([[2.0, 20], [6, 60]])]
    steps, mean, low, high = band_over_runs(runs)
    assert (steps[0], steps[-1]) == (2, 10)
    assert np.allclose([low, mean, high], [steps, 2 * steps, 3 * steps])
