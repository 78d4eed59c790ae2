"""A value from an environment variable is stored as its reference, and no secret is stored."""

import json
import os
import pickle
import shutil
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import rlops
from rlops.cli.launch import config_for
from rlops.config.changes import with_settings
from rlops.config.loading import load_config
from rlops.config.overrides import overrides_from_dict
from rlops.config.stored import flatten, load_saved_config, save_config
from rlops.config.tree import escape_interpolations
from rlops.evaluation.inputs import open_saved_run
from rlops.runs.output import SecretMasker
from tests.commands import ROOT, TINY
from tests.config.support import load, refusal
from tests.tracking.inline import inline_delivery
from tests.training import signs

SECRET = "made-up-1"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("SIGNS_KEY", SECRET)
    monkeypatch.setenv("SIGNS_PIN", "4711")


def saved(config, folder):
    save_config(config, folder / "config.yaml")
    return folder / "config.yaml"


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("${oc.env:SIGNS_KEY}", "${oc.env:SIGNS_KEY}"),
        ("${oc.env:SIGNS_PIN,0}", "${oc.env:SIGNS_PIN}"),
        ("${oc.decode:${oc.env:SIGNS_PIN}}", "${oc.decode:${oc.env:SIGNS_PIN}}"),
        ("at-${seed}-${oc.env:SIGNS_KEY}", "at-0-${oc.env:SIGNS_KEY}"),
        ("${env.kwargs.first}", "${oc.env:SIGNS_KEY}"),
        ("${oc.env:SIGNS_ABSENT,plain}", "plain"),
    ],
)
def test_whatever_its_name_a_value_is_stored_as_its_reference(tmp_path, typed, stored):
    config = load_config(["+env.kwargs.first=${oc.env:SIGNS_KEY}", f"+env.kwargs.x={typed}"])
    for each in (config, with_settings(config, overrides_from_dict({"algo.lr": "0.1"}))):
        path = saved(each, tmp_path)
        assert (
            yaml.safe_load(path.read_text())["env"]["kwargs"]["x"] == flatten(each)["env.kwargs.x"] == stored
        )
        assert load_saved_config(path) == each


@settings(derandomize=True, max_examples=12, deadline=None)
@given(*[st.text("a\\${}*", min_size=least, max_size=5) for least in (0, 1, 0)])
def test_any_text_around_any_value_comes_back(tmp_path_factory, before, value, after):
    folder = tmp_path_factory.mktemp("conf")
    text = f"{escape_interpolations(before + '${')[:-3]}${{oc.env:SIGNS_KEY}}{escape_interpolations(after)}"
    (folder / "mine.yaml").write_text(json.dumps({"env": {"kwargs": {"x": text}}}))
    with mock.patch.dict(os.environ, SIGNS_KEY=value):
        config = load_config(["--config-dir", str(folder), "--config-name", "mine"])
        assert load_saved_config(saved(config, folder)).env.kwargs == {"x": before + value + after}


def test_an_unset_variable_is_asked_for_and_a_kept_one_is_stored(tmp_path, monkeypatch):
    args = ["+env.kwargs.x=${oc.env:SIGNS_PIN,0}", "seed=${oc.env:SIGNS_PIN}"]
    secret, plain = load_config(args), load_config([*args, "secrets.keep=[env.kwargs.x]"])
    monkeypatch.delenv("SIGNS_PIN")
    assert "env.kwargs.x" in refusal(load_saved_config, saved(secret, tmp_path))
    config = load_saved_config(saved(plain, tmp_path))
    assert (config.env.kwargs["x"], config.seed) == ("4711", 4711)


@pytest.mark.parametrize(
    "typed",
    [
        "db_pass=hunter22",
        "api_keys=[hunter22]",
        "args=[--password,hunter22]",
        "'line=sim --api-key hunter22'",
        "wandb_key=hunter22hunter22",
    ],
)
def test_a_typed_secret_is_left_out_and_asked_for(tmp_path, typed):
    path = saved(load(f"+env.kwargs.{typed}"), tmp_path)
    assert "hunter22" not in path.read_text()
    assert "Give it again" in refusal(load_saved_config, path)


def test_settings_with_like_names_are_kept(tmp_path):
    config = load(
        "+env.kwargs.obs_key=joint_positions_2 +env.kwargs.low_pass=0.5 +env.kwargs.compass=magnetic"
    )
    assert load_saved_config(saved(config, tmp_path)) == config


def test_a_secret_is_masked_however_a_traceback_spells_it(monkeypatch):
    monkeypatch.setenv("SIGNS_KEY", secret := 'it\'s\\a "sécret"')
    args = [
        "+env.kwargs.x=go ${oc.env:SIGNS_KEY}",
        "+env.kwargs.password=73914682",
        "+env.kwargs.db=db://me:hunter22@h",
    ]
    spellings = [repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret), "73914682", "hunter22"]
    assert list(map(SecretMasker(load_config(args)), spellings)) == ["***"] * 5


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_failed_run_stores_no_secret(project):
    own = ("+env.kwargs.fail=true", "+env.kwargs.x=${oc.env:SIGNS_KEY}", "watchdog.max_restarts=0")
    with inline_delivery(), pytest.raises(rlops.TrainingError, match="login failed"):
        rlops.train(*signs.ARGS, *own)
    assert files_with("login failed", project) and not files_with(SECRET, project)


def test_a_modules_secret_argument_is_in_no_checkpoint(project):
    module = ("policy.target=tests.algorithms.test_policies:Linear", "+policy.kwargs.width=2")
    with inline_delivery():
        run = rlops.train(*TINY, *module, "+policy.kwargs.x=${oc.env:SIGNS_KEY}")
    assert not files_with(SECRET, project)
    assert run.policy()._policy_set.policies["agent"].spec.model_config["x"] == SECRET


@pytest.fixture
def theirs(tmp_path):
    """A function that changes the config of a stored run, and returns the run's folder."""

    def changed(**sections):
        run = shutil.copytree(ROOT / "tests/fixtures/run-format-2", tmp_path / "run")
        tree = yaml.safe_load((run / "config.yaml").read_text())
        tree |= {name: tree.get(name, {}) | each for name, each in sections.items()}
        (run / "config.yaml").write_text(yaml.safe_dump(tree))
        return run

    return changed


READ = "${oc.env:SIGNS_KEY}"


@pytest.mark.parametrize(
    "sections",
    [
        {"tracking": {"tags": {"x": READ}, "experiment": READ}, "run": {"name": f"a {READ}"}},
        {"tracking": {"uri": f"http://127.0.0.1:9/{READ}"}},
        {"env": {"kwargs": {"x": READ}}},
        {"env": {"kwargs": {"x": READ}}, "secrets": {"keep": ["env.kwargs"]}},
    ],
)
def test_another_persons_run_gets_no_variable_into_a_store(theirs, sections):
    config = load_saved_config(theirs(**sections) / "config.yaml", needs=())
    assert SECRET not in f"{flatten(config)} {config.tracking} {config.run}"


def test_nor_by_way_of_another_key(theirs):
    run = theirs(env={"kwargs": {"x": READ}}, run={"name": "${env.kwargs.x}"})
    assert "run.name" in refusal(load_saved_config, run / "config.yaml")


@pytest.mark.parametrize("mine", ["http://127.0.0.1:8", ""])
def test_nor_does_its_store_get_the_login_for_mine(theirs, monkeypatch, mine):
    run = theirs(tracking={"uri": "http://127.0.0.1:9"})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mine)
    assert open_saved_run(str(run), "last").tracking.uri == "http://127.0.0.1:9"
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", SECRET)
    assert open_saved_run(str(run), "last").tracking.uri != "http://127.0.0.1:9"
    assert "tracking.uri" in refusal(config_for, [f"resume={run}"])
    assert config_for([f"resume={run}", "tracking.uri=http://127.0.0.1:9"]).resume


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_a_pickle_that_the_manifest_does_not_list_is_not_read(project):
    with inline_delivery():
        run = rlops.train(*signs.ARGS, "stop.env_steps=256")
        for name in ("callbacks.pkl", "env_calls.pkl"):
            Path(run.result["checkpoint"], name).write_bytes(pickle.dumps(Planted()))
        assert rlops.train(f"resume={run.dir}", "stop.env_steps=512").result["env_steps"] == 512
    assert not Path("unpickled").exists()
