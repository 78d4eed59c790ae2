"""The benchmarks use rlops's internal modules, so this checks that they still start. Nothing is timed."""

import re

import pytest

from benchmarks.__main__ import SUITES
from benchmarks.gpu import steps_per_second
from benchmarks.learning import RUNS, SPREAD
from benchmarks.parallel import ENVS
from benchmarks.scores import TASKS
from benchmarks.workloads import WORKLOADS
from rlops.launch import main
from tests.commands import ROOT

LAUNCHES = {
    **{name: workload.overrides() for name, workload in WORKLOADS.items()},
    **{
        f"{name}, {layout}": [*env, *more]
        for name, (env, layouts) in ENVS.items()
        for layout, more in layouts.items()
    },
    **{name: overrides for name, (overrides, *_) in RUNS.items()},
    **{task.label: task.args.split() for task in TASKS if not task.is_peer},
    "spread": SPREAD,
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_its_overrides_have_a_plan(name, capsys):
    assert main([*LAUNCHES[name], "dry_run=true"]) == 0
    assert "Plan:" in capsys.readouterr().out


def test_the_gpu_benchmark_samples_on_the_cpu():
    assert steps_per_second("cpu", slots=4, seconds=0.01) > 0


def test_the_manual_has_figures_from_every_suite():
    named = re.findall(r"`(\w+)[ `]", (ROOT / "docs/benchmarks.md").read_text())
    assert set(SUITES) <= set(named)
