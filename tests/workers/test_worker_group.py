import gymnasium
import pytest

from rlops.errors import Failure
from tests.algorithms.rigs import job_of

SMALL = ("algo.train_batch_size=16", "algo.minibatch_size=16", "parallel.envs_per_worker=2")


class Windy(gymnasium.Env):
    """One of its copies raises at its next step when `breaks` is set on the class."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)
    wind, breaks = 0, False

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if Windy.breaks:
            Windy.breaks = False
            raise ValueError("a gust")
        return 0, 0.0, False, False, {}

    def add_wind(self, wind):
        self.wind += wind

    def get_wind(self):
        return self.wind


def test_a_rebuilt_env_gets_each_earlier_call_once(tmp_path, monkeypatch):
    with job_of(tmp_path, f"env.target={__name__}:Windy", *SMALL) as job:
        for wind in (1, 1, 5):
            job.call_envs("add_wind", wind)
        monkeypatch.setattr(Windy, "breaks", True)
        job.batch()
        assert job.workers.restarts == 1 and job.call_envs("get_wind") == [7, 7]


def test_an_error_outside_the_env_is_not_retried(tmp_path, monkeypatch):
    with job_of(tmp_path, f"env.target={__name__}:Windy", *SMALL) as job:
        monkeypatch.setattr("rlops.sampling.sampler.Sampler.sample", lambda *_: 1 / 0)
        with pytest.raises(Failure, match=r"(?s)outside the env.*ZeroDivisionError"):
            job.batch()
        assert job.workers.restarts == 0
