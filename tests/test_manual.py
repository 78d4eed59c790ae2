"""The manual's commands and code are run as they stand."""

import re
import shlex

import pytest

from rlops.cli.launch import main
from tests.commands import ROOT, Command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FILES = dict(
    each for page in PAGES for each in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page.read_text(), re.S)
)
NEEDS_MORE = re.compile(r"resume=|cluster=|--config-dir|RUN|my_|gpu=|\.\.\.")


def commands(name):
    lines = (
        line
        for page in PAGES
        for line in re.findall(rf"^python -m rlops\.{name} (.*)", page.read_text().replace("\\\n", ""), re.M)
    )
    return [line for line in dict.fromkeys(lines) if not NEEDS_MORE.search(line)]


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, code in FILES.items():
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("line", commands("launch"))
def test_a_launch_has_a_plan_and_the_manuals_own_code_trains(project, line, capsys):
    args = shlex.split(line, comments=True)
    assert main([*args, "dry_run=true"]) == 0
    assert capsys.readouterr().out
    if "target=" in line:
        assert (
            "Finished"
            in Command("launch", project, *args, "stop.env_steps=1", "algo.num_epochs=1").wait().stdout
        )


@pytest.mark.parametrize("line", commands("check"))
def test_the_manuals_envs_are_sound(project, line):
    assert "env=" in Command("check", project, *shlex.split(line, comments=True)).wait().stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
