"""What keeps the source readable. import-linter holds the direction of imports."""

import ast
import sys
from collections import Counter
from pathlib import Path

import pytest

import rlops
from tests.commands import ROOT

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "rlops").rglob("*.py")}
CLASSES = [node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def test_every_class_has_a_docstring_and_a_name_of_its_own():
    assert [node.name for node in CLASSES if not ast.get_docstring(node)] == []
    assert [
        name for name, count in Counter(node.name.lstrip("_") for node in CLASSES).items() if count > 1
    ] == []


def test_only_the_commands_print():
    printing = {
        path.relative_to(ROOT / "rlops").parts[0]
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and node.id == "print"
    }
    assert printing == {"cli"}


@pytest.mark.parametrize(("log_every_s", "most"), [(600, 25), (0, 28)])
def test_a_steady_iteration_runs_through_few_files(project, log_every_s, most):
    files = set()

    class Trace(rlops.Callback):
        def on_iteration(self, trainer, metrics):
            note = lambda frame, *_: files.add(Path(frame.f_code.co_filename))  # noqa: E731
            sys.setprofile(note if trainer.iteration == 2 else None)

    rlops.train(
        "env=single",
        "stop.env_steps=6144",
        f"run.log_every_s={log_every_s}",
        callbacks=[Trace(), rlops.ProgressBar()],
    )
    own = sorted(str(path.relative_to(ROOT)) for path in files if path in SOURCES)
    assert "rlops/sampling/sampler.py" in own
    assert len(own) <= most, own
