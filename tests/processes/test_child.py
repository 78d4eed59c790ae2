import signal

import pytest

from rlops.processes.child import Child
from tests.processes.jobs import exit_with_what_is_sent


@pytest.mark.parametrize("fork", [True, False])
def test_a_child_talks_and_exits_with_what_it_returns(fork):
    child = Child(exit_with_what_is_sent, fork=fork)
    child.connection.recv()
    assert child.wait(0) is None
    child.send(7)
    assert child.wait() == 7
    child.send("to nobody")


def test_a_signal_gives_a_negative_exit_code():
    child = Child(exit_with_what_is_sent)
    child.connection.recv()
    child.send_signal(signal.SIGTERM)
    assert child.wait() == -signal.SIGTERM


def test_a_sidecar_is_light_outlasts_signals_and_cannot_import_the_users_files(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with (tmp_path / "log").open("ab") as log:
        child = Child(exit_with_what_is_sent, sidecar=True, environment={"GREETING": "hello"}, output=log)
    greeting, path, has_torch = child.connection.recv()
    assert (greeting, has_torch) == ("hello", False) and not {"", str(tmp_path)} & set(path)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        child.send_signal(number)
    child.send(0)
    assert child.wait() == 0 and (tmp_path / "log").read_text() == "printed\n"
