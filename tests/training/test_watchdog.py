from types import SimpleNamespace

import pytest

from rlops.config.schema import WatchdogConfig
from rlops.errors import Failure
from rlops.workers import watchdog


@pytest.fixture
def spend_at(monkeypatch):
    budget = watchdog.RestartBudget(WatchdogConfig(stall_s=None, max_restarts=2), "Worker 1")

    def spend(second, raised=False, recovers=False):
        monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: second))
        budget.spend("its env raised", raised)
        if recovers:
            budget.recovered()

    return spend


def test_only_the_faults_of_the_last_ten_minutes_count(spend_at):
    for second in (0, 301, 602, 903):
        spend_at(second, raised=True, recovers=True)
    with pytest.raises(Failure, match=r"Worker 1 has used up watchdog\.max_restarts=2"):
        spend_at(1000)


def test_an_env_that_is_slow_to_fail_does_not_get_its_whole_budget(spend_at):
    spend_at(1, raised=True)
    with pytest.raises(Failure, match="only failed for 30 seconds"):
        spend_at(32, raised=True)


@pytest.mark.parametrize("recovers", [False, True])
def test_an_env_that_has_never_worked_shows_its_error_only_if_it_recovers(capsys, recovers):
    budget = watchdog.RestartBudget(WatchdogConfig(stall_s=None, max_restarts=2), "Worker 1")
    for _ in range(2):
        budget.spend("its env raised:\nValueError: typo", raised=True)
    if recovers:
        budget.recovered()
    with pytest.raises(Failure, match="ValueError: typo"):
        budget.spend("its env raised:\nValueError: typo", raised=True)
    assert capsys.readouterr().err.count("ValueError: typo") == 2 * recovers
