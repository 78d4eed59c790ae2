import pytest

from rlops.config.composition import GROUPS
from rlops.config.loading import load_config
from rlops.config.yaml_files import CONF_DIR
from tests.config import key_reference
from tests.config.support import load, refusal

EXPERIMENT = """\
# @package _global_
defaults:
  - override /env: task_switching
  - override /algo: dqn
run:
  name: été
env:
  normalize_obs: off
  kwargs: {zip: 010, at: 12:30, off: no}
stop:
  env_steps: 1e6
"""
SAME = (
    "env=task_switching algo=dqn run.name=été stop.env_steps=1000000 env.normalize_obs=false "
    "+env.kwargs.zip=010 +env.kwargs.at=12:30 +env.kwargs.off=false"
)


@pytest.fixture
def with_file(tmp_path):
    folder = tmp_path / "l'été, conf"

    def load_with(content, name="experiment/mine.yaml", *args):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(["--config-dir", str(folder), *(args or ["experiment=mine"])])

    return load_with


@pytest.mark.parametrize(
    "content",
    [
        EXPERIMENT,
        EXPERIMENT.encode("utf-8-sig"),
        EXPERIMENT.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + EXPERIMENT).encode("utf-16-be"),
        EXPERIMENT.removeprefix("# @package _global_\n"),
        EXPERIMENT + "checkpoint:\n  # keep: 1\n",
    ],
    ids=["clean", "bom", "utf16-crlf", "utf16-be", "no-header", "bare-heading"],
)
def test_an_experiment_however_it_was_saved(with_file, content):
    assert with_file(content) == load(SAME)


def test_the_command_line_wins_over_an_experiment(with_file):
    config = with_file(EXPERIMENT, "experiment/mine.yaml", "+experiment=mine", "tasks=phases", "run.name=x")
    assert (config.tasks.name, config.run.name, config.algo.name) == ("phases", "x", "dqn")


def test_a_users_own_choice_and_group(with_file):
    config = with_file("defaults: [batched, _self_]\nid: Mine-v0\nkwargs:\n", "env/mine.yaml", "env=mine")
    assert config == load("env=batched env.id=Mine-v0")
    assert with_file("# @package _global_\nseed: 7\n", "site/lab.yaml", "site=lab").seed == 7


ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("stop:\n\tminutes: 1\n", "mine.yaml, line 2: YAML allows no tab"),
        ("seed: 1\nrun: {}\nseed: 2\n", "mine.yaml, line 3: duplicate key seed, also on line 1"),
        ("policy:\n  hidden: 64, 64\n", "mine.yaml, line 2: the comma"),
        ("algo:\n  lr: 0,001\n", "mine.yaml, line 2: the comma"),
        ("run:\n  name: a: b\n", "mine.yaml, line 2"),
        ("seed: 1\n# é\n".encode("latin-1"), "mine.yaml, line 2: this is not UTF-8"),
        ("seed: 1\n".encode("utf-16-le"), "Save the file as UTF-8"),
        ("seed: !!python/name:os.getcwd\n", "mine.yaml, line 1"),
        ("# nothing\n", "mine.yaml is empty"),
        ("seed:1\n", "space after each colon"),
        ("run:\n  name: no\n", "Quote it"),
        ("algo:\n  gama: 0.9\n", "Did you mean algo.gamma?"),
        ("algo: dqn\n", "override /algo: dqn"),
        ("defaults:\n  - override /algo: pop\n", "algo/pop"),
        ("defaults: [mine]\n", "leads back"),
        ("defaults: 3\n", "defaults"),
        ("x: " + "[" * 5000 + "]" * 5000, "20 levels"),
        ("x: &x [*x]\n", "20 levels"),
        (ALIAS_BOMB, "too large"),
        ("#" * 1_000_001, "too large"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_file_is_refused_with_its_place(with_file, content, expected):
    assert expected in refusal(with_file, content)


def test_a_file_that_would_not_be_read_is_refused(with_file):
    assert "Rename mine.yml" in refusal(with_file, "seed: 1\n", "experiment/mine.yml")
    assert "name of a built-in file" in refusal(with_file, "lr: 1\n", "algo/ppo.yaml", "algo=ppo")


def test_every_key_is_explained():
    files = [
        CONF_DIR / "config.yaml",
        *(file for group in GROUPS for file in (CONF_DIR / group).glob("*.yaml")),
    ]
    keys = [(file.name, *key) for file in files for key in key_reference.keys_of(file)]
    assert ("config.yaml", "stop.minutes", "null", "training time") in keys
    assert [(file, key) for file, key, default, comment in keys if default and not comment] == []


def test_the_key_reference_is_current():
    page = key_reference.PAGE.read_text(encoding="utf-8")
    assert page.endswith(key_reference.reference()), "Run: python -m tests.config.key_reference"
