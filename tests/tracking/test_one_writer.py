"""A run whose job is on another machine, where only its points show whether it is alive."""

import time
from types import SimpleNamespace

import pytest

from rlops.config.loading import load_config
from rlops.errors import ConfigError
from rlops.tracking import fetch
from rlops.training.workspace import claim_folder
from tests.tracking.stores import client_for, fresh_store


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """Time passes only while rlops sleeps. The job logs a point a second until `lives_s`."""
    uri = fresh_store(tmp_path)
    client, start = client_for(uri), time.time()
    run_id = client.create_run("0", tags={"rlops.host": "head-1"}).info.run_id
    job = SimpleNamespace(uri=uri, id=run_id, now_s=0, lives_s=0, last_status=None, skew_s=0)
    job.status = lambda: client.get_run(run_id).info.status

    def sleep(seconds):
        job.now_s += seconds
        if job.now_s <= job.lives_s:
            client.log_metric(
                run_id, "system/cpu", 1, int((start + job.now_s + job.skew_s) * 1000), job.now_s
            )
        elif job.last_status:
            client.set_terminated(run_id, job.last_status)

    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: job.now_s, time=lambda: start + job.now_s)
    monkeypatch.setattr(fetch, "time", clock)
    return job


def test_a_live_run_cannot_be_resumed(remote, tmp_path):
    remote.lives_s = 1000
    config = load_config([f"resume={remote.id}", f"tracking.uri={remote.uri}", f"run.dir={tmp_path}/run"])
    with pytest.raises(ConfigError, match="is still running, on head-1"), claim_folder(config):
        pass
    assert remote.status() == "RUNNING" and not (tmp_path / "run").exists()


def test_the_next_attempt_waits_for_the_one_that_is_saving(remote):
    remote.lives_s, remote.last_status = 70, "FINISHED"
    fetch.await_sole_use(remote.id, remote.uri, wait_s=900)
    assert (remote.now_s, remote.status()) == (71, "FINISHED")


@pytest.mark.parametrize("skew_s", [0, 3600])
def test_a_run_that_falls_silent_is_marked_and_taken_over(remote, skew_s):
    remote.lives_s, remote.skew_s = 5, skew_s
    fetch.await_sole_use(remote.id, remote.uri, wait_s=900)
    assert remote.now_s == pytest.approx(5 + 45, abs=1) and remote.status() == "KILLED"
