"""The central critic and self-play, with workers, envs and learners in Ray actors."""

from collections import Counter

import pytest
import ray

from rlops.backends.local import LocalBackend
from rlops.config.loading import load_config
from rlops.plan.model import Capacity, Node
from rlops.plan.planner import make_plan
from rlops.workers.remote_workers import RemoteWorkers
from tests.algorithms.rigs import job_of
from tests.games.envs import game, player
from tests.games.test_central_critic import RAW, SHARED, assert_points_to_its_own_moment
from tests.games.test_self_play import playing


@pytest.fixture(scope="module", autouse=True)
def local_ray(own_environment, tmp_path_factory):
    roomy = make_plan(load_config(["parallel=workers", "parallel.workers=4"]), Capacity((Node(1),)))
    with LocalBackend().ray(roomy, tmp_path_factory.mktemp("logs")):
        yield


def test_the_state_crosses_from_remote_envs_to_a_remote_learner(tmp_path):
    layout = ("parallel=remote_envs", "parallel.envs_per_worker=4", "parallel.env_processes=1")
    with job_of(tmp_path, *game("Counting"), *RAW, SHARED, *layout, "algo.num_learners=1") as job:
        samples = job.workers.sample(job.policies, 0, None)
        assert "learner/team/value_loss" in job.iterate()
    batch = samples.batches["team"]
    assert_points_to_its_own_moment(batch["obs"], batch["global_index"], samples.global_states["table"])


def test_a_member_is_sent_to_a_worker_once_and_again_to_its_replacement(tmp_path, monkeypatch):
    sent, assign = Counter(), RemoteWorkers._assign

    class Counted:
        def __init__(self, worker):
            self.sample, self._worker, self._actor = self, worker, worker.actor

        def remote(self, request, steps, opponents):
            sent.update((self._worker.index, self._worker.replacements, each) for each in opponents)
            return self._actor.sample.remote(request, steps, opponents)

    def counting(group, worker, steps):
        actor, worker.actor = worker.actor, Counted(worker)
        assign(group, worker, steps)
        worker.actor = actor

    monkeypatch.setattr(RemoteWorkers, "_assign", counting)
    args = (*game("Bidding"), "parallel=workers", "parallel.workers=1", "parallel.envs_per_worker=8")
    args += ("parallel.overlap=true", "policy.critic=central", f"self_play.opponents=[{player('high')}]")
    with playing(tmp_path, *args, "self_play.size=3", "watchdog.max_restarts=1") as (job, iterate):
        iterate(6)
        ray.kill(job.workers._workers[0].actor)
        assert iterate(6)["workers/restarts"] == 1 and job.games
    assert set(sent.values()) == {1}
    # The first self and the scripted player never leave the pool.
    assert {(0, life, each) for life in (0, 1) for each in (0, 2)} <= set(sent) and len(sent) >= 15
