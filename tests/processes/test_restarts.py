from types import SimpleNamespace

import pytest

from rlops.errors import Failure
from rlops.processes import restarts
from rlops.processes.faults import Crash, Fault, Hang, NodeLost


@pytest.fixture
def spend_at(monkeypatch):
    budget = restarts.RestartBudget(2, "Worker 1")

    def spend(second, kind=Crash, recovers=False):
        monkeypatch.setattr(restarts, "time", SimpleNamespace(monotonic=lambda: second))
        budget.spend(kind("it went wrong"))
        if recovers:
            budget.recovered()

    return spend


def test_only_the_faults_of_the_last_ten_minutes_count(spend_at):
    for second in (0, 301, 602, 903):
        spend_at(second, Fault, recovers=True)
    with pytest.raises(Failure, match=r"Worker 1 has used up watchdog\.max_restarts=2"):
        spend_at(1000)


def test_hangs_in_a_row_use_the_budget_up_however_long_each_takes(spend_at):
    for second in (601, 1202):
        spend_at(second, Hang)
    with pytest.raises(Failure, match="has used up"):
        spend_at(1803, Hang)


def test_a_lost_node_is_counted_and_costs_nothing(capsys):
    budget = restarts.RestartBudget(0, "Worker 1")
    budget.spend(NodeLost("its node is gone."))
    assert budget.restarts == 1 and "worker 1 lost its node" in capsys.readouterr().err


def test_an_env_that_is_slow_to_fail_does_not_get_its_whole_budget(spend_at):
    spend_at(1, Fault)
    with pytest.raises(Failure, match="only failed for 30 seconds"):
        spend_at(32, Fault)


@pytest.mark.parametrize("recovers", [False, True])
def test_an_env_that_has_never_worked_shows_its_error_only_if_it_recovers(capsys, recovers):
    budget = restarts.RestartBudget(2, "Worker 1")
    for _ in range(2):
        budget.spend(Fault("its env raised:\nValueError: typo"))
    if recovers:
        budget.recovered()
    with pytest.raises(Failure, match="ValueError: typo"):
        budget.spend(Fault("its env raised:\nValueError: typo"))
    assert capsys.readouterr().err.count("ValueError: typo") == 2 * recovers
