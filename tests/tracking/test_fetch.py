import shutil

import pytest

from rlops.errors import ConfigError
from rlops.runs import checkpoints
from rlops.tracking.fetch import download_run, find_run, local_folder_of, open_run, run_id_of, uri_of
from tests.tracking.jobs import begun, deliver, run_folder, save_checkpoint
from tests.tracking.stores import client_for

pytestmark = pytest.mark.usefixtures("no_sender")


@pytest.fixture
def run_id(folder, uri):
    tracker = begun(folder, uri)
    tracker.log_artifact(save_checkpoint(folder, 5))
    tracker.log_artifact(folder.config)
    tracker.close("finished")
    deliver(folder, uri)
    return tracker.run_id


def test_an_id_opens_its_own_folder_while_that_holds_the_run(folder, uri, run_id):
    assert open_run(run_id, uri) == open_run(folder.path.name, None) == folder
    assert (local_folder_of(run_id, uri), uri_of(folder)) == (folder.path, uri)
    shutil.rmtree(folder.path)
    begun(run_folder(folder.path), uri)
    deliver(folder, uri)
    assert local_folder_of(run_id, uri) is None


def test_a_cached_download_follows_the_run(folder, uri, run_id, tmp_path):
    shutil.rmtree(folder.path)
    assert not open_run(run_id, uri, checkpoints=False).checkpoints.exists()
    cached = open_run(run_id, uri)
    assert cached.path.is_relative_to(tmp_path / "cache")
    assert checkpoints.find(cached).env_steps == 5

    retry = download_run(run_id, uri, tmp_path / "retry")
    tracker = begun(retry, uri, resume_step=5)
    tracker.log_artifact(save_checkpoint(retry, 9))
    tracker.remove_artifact(checkpoints.find(retry, 5).path)
    tracker.log_artifact(save_checkpoint(retry, 12) / "weights")  # An upload cut short.
    deliver(retry, uri)
    assert run_id_of(retry) == run_id
    shutil.rmtree(retry.path)
    assert [path.name for path in open_run(run_id, uri).checkpoints.iterdir()] == ["step-000000000009"]


def test_what_is_not_a_run_is_refused(uri, run_id, tmp_path):
    foreign = client_for(uri).create_run("0").info.run_id
    for run, store, message in [
        ("nowhere", uri, "is not a folder"),
        ("x" * 5000, uri, "is not a folder"),
        (str(tmp_path), uri, "has no config.yaml"),
        ("0" * 32, uri, "has no run"),
        (run_id, None, "has no run"),
        (foreign, uri, "has no config.yaml"),
    ]:
        with pytest.raises(ConfigError, match=message):
            open_run(run, store)
    assert not (tmp_path / "runs").exists()
    with pytest.raises(ConfigError, match="already holds another run"):
        download_run(run_id, uri, run_folder(tmp_path / "taken").path)


def test_a_run_is_found_by_tags_whatever_they_hold(uri, tmp_path):
    texts = ["plain-1", "it's", 'a" or "1', "x' AND tags.b = 'y", "100%_\\", "é `and` $HOME;"]
    ids = []
    for index, text in enumerate(texts):
        folder = run_folder(tmp_path / str(index))
        begun(folder, uri, tags={"job": text, text: "key"}, experiment="o'clock")
        deliver(folder, uri)
        ids.append(run_id_of(folder))
    assert [find_run(uri, "o'clock", {"job": text, text: "key"}) for text in texts] == ids
    assert find_run(uri, "o'clock", {"job": "%"}) is None
    assert find_run(uri, "absent", {"job": "plain-1"}) is None
