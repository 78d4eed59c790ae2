import sys
from types import SimpleNamespace

import pytest

from rlops.processes import watchdog


@pytest.fixture
def tick_at(monkeypatch):
    time = SimpleNamespace(now=0, monotonic=lambda: time.now)
    monkeypatch.setattr(watchdog, "time", time)
    clock = watchdog.StallClock(3, beats=0)

    def tick(second, beats=0):
        time.now = second
        return clock.tick(beats)

    return tick


def test_only_a_heartbeat_that_stands_still_is_a_hang(tick_at):
    assert not any(tick_at(second, beats=second // 3) for second in range(1, 31))
    assert [tick_at(second, beats=10) for second in range(31, 35)] == [False, False, False, True]


def test_a_suspension_is_no_hang(tick_at):
    assert [tick_at(second) for second in (1, 5000, 5001, 5002)] == [False, False, False, True]


def test_nothing_hangs_under_a_debugger(tick_at, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydevd", SimpleNamespace())
    assert not any(tick_at(second) for second in range(1, 10))
