import pickle
import sys

import pytest

from rlops.config.targets import load_target
from tests.config.support import refusal


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)

    def write_file(name, text=""):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    yield write_file
    for name in set(sys.modules) - before:
        if str(tmp_path) in (getattr(sys.modules[name], "__file__", None) or ""):
            del sys.modules[name]


def test_a_file_finds_its_siblings_and_runs_once(write):
    write("mes envs/maze_sizes.py", "SIZE = 8")
    write("mes envs/maze_env.py", "from maze_sizes import SIZE\nclass Maze:\n    size = SIZE")
    maze = load_target("mes envs/maze_env.py:Maze", "env.target")
    assert maze is load_target("maze_env:Maze", "hook") is pickle.loads(pickle.dumps(maze))
    assert load_target("mes envs/maze_env.py:Maze.size", "hook") == 8


def test_a_file_in_a_package_may_import_relatively(write):
    write("maze_pkg/__init__.py", "SIZE = 9")
    write("maze_pkg/env.py", "from . import SIZE")
    assert load_target("maze_pkg/env.py:SIZE", "k") == load_target("maze_pkg.env:SIZE", "k") == 9


def test_files_whose_names_are_taken_or_odd_stay_apart(write):
    names = ["a/maze_env.py", "b/maze_env.py", "json.py", "my-env.v2.py"]
    for name in names:
        write(name, f"WHO = [{name!r}]")
    assert [load_target(f"{name}:WHO", "k")[0] for name in names] == names
    assert load_target("json.py:WHO", "k") is load_target("json.py:WHO", "k")
    assert hasattr(sys.modules["json"], "dumps")


def test_refusals_name_the_key(write):
    write("maze_env.py", "class Maze: ...")
    write("maze_broken.py", "\nimport not_installed_anywhere")
    assert "Did you mean Maze?" in refusal(load_target, "maze_env.py:Mase", "env.target")
    assert "hook=maze_nowhere.x:f: there is no module" in refusal(load_target, "maze_nowhere.x:f", "hook")
    message = refusal(load_target, "maze_broken.py:Maze", "env.target")
    assert 'maze_broken.py", line 2' in message and "not_installed_anywhere" in message
    assert "importlib" not in message and "targets.py" not in message
