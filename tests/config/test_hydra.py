"""What a Hydra user types from habit."""

import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import hydra
import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra

from rlops.cli.launch import main
from rlops.config.stored import load_saved_config, save_config
from tests.config.support import load, load_dict, refusal


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into ./conf, in a fresh working folder."""
    monkeypatch.chdir(tmp_path)

    def write_file(name, text):
        (tmp_path / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf" / name).write_text(text)

    return write_file


@pytest.fixture
def printed(capsys):
    def run(line):
        assert main(shlex.split(line)) == 0
        return capsys.readouterr().out

    return run


def test_cfg_prints_the_config_and_resolve_fills_it_in(printed):
    line = "algo=sac seed=4 run.name=s${seed}"
    shown = yaml.safe_load(printed(f"{line} --cfg job"))
    assert (shown["algo"]["tau"], shown["run"]["name"], "hydra" in shown) == (0.005, "s${seed}", False)
    assert yaml.safe_load(printed(f"-c job --resolve {line}"))["run"]["name"] == "s4"
    own = yaml.safe_load(printed(f"{line} --cfg=hydra"))
    assert list(own) == ["hydra"] and own["hydra"]["runtime"]["choices"]["algo"] == "sac"
    assert set(yaml.safe_load(printed(f"{line} --cfg all"))) == {"hydra", *shown}


def test_package_prints_one_part(printed):
    assert printed("--cfg job -p checkpoint") == "# @package checkpoint\nevery_s: 300\nkeep: 3\n"
    assert printed("--cfg job --package algo.lr algo.lr=0.5") == "0.5\n"
    assert list(yaml.safe_load_all(printed("-m seed=1,2 --cfg job -p seed"))) == [1, 2]


@pytest.mark.parametrize(
    "option", ["--cfg job", "--cfg all --resolve", "-c job -p env.kwargs.api_key", "--info"]
)
def test_what_is_printed_holds_no_secret(printed, monkeypatch, option):
    monkeypatch.setenv("URL", "http://me:hunter2@h")
    secrets = "+env.kwargs.api_key=hunter2 tracking.uri=${oc.env:URL} '+env.kwargs.db={password: hunter2}'"
    text = printed(f"{secrets} {option}")
    assert "hunter2" not in text and "***" in text


def test_info_names_the_folders_and_files(printed, write, tmp_path):
    write("experiment/mine.yaml", "defaults:\n  - override /algo: dqn\n")
    text = printed("-cd conf experiment=mine --info")
    assert f"{tmp_path}/conf\n" in text and "double_q: true" in text
    assert ["algo/_replay", "algo", "algo/dqn"] in [row.split() for row in text.splitlines()]
    assert "double_q" not in printed("-cd conf experiment=mine -i defaults")


def test_the_command_prints_and_imports_nothing_heavy(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "rlops.launch", "--cfg", "job", "--resolve"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "omegaconf" in imported and not imported & {"torch", "ray", "mlflow"}
    assert yaml.safe_load(done.stdout)["algo"]["name"] == "ppo"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--resolve", "Add --cfg job"),
        ("--cfg", "Write --cfg job"),
        ("--cfg jobs", "invalid choice"),
        ("--cfg job --info", "Pass one of them"),
        ("--cfg job -p algoo", "Did you mean algo?"),
        ("--config-name mine", "Name the folder that holds it with --config-dir"),
        ("-m seed=0,1 hydra/launcher=joblib", "cluster.max_jobs"),
        ("-m +hydra.launcher.n_jobs=4", "cluster.max_jobs"),
        ("-m hydra/sweeper=optuna algo.lr=interval(0,1)", "Use -m with values"),
        ("hydra.job.chdir=true", "run.dir"),
        ("hydra.sweep.dir=x", "with -m, run.dir"),
        ("hydra.searchpath=[a]", "--config-dir"),
        ("hydra.verbose=true", "no such setting"),
        ("run.name=${hydra:runtime.cdw}", "Did you mean runtime.cwd?"),
        ("run.name=${hydra:runtime.output_dir}", "run.dir, which is not set"),
        ("+env.kwargs._target_=pkg.Maze", "under an argument's name"),
        ("env.size=3", "+env.kwargs.NAME"),
    ],
)
def test_bad_options_name_what_to_use(line, expected):
    assert expected in refusal(main, shlex.split(line))


def test_an_unknown_key_gets_the_nearest_names_only():
    message = refusal(load, "algo.epochs_per_batch_xyz=3")
    assert "The nearest names are" in message and message.count(",") == 2
    assert refusal(load, "zzz=3").count(",") == refusal(load, "parallel.zzz=3").count(",") == 2
    assert "Choose from: all, auto, env, learner, none." in refusal(load, "gpu=zzz")


@pytest.mark.parametrize(
    ("text", "extra", "same"),
    [
        ("seed: 3\n", "", "seed=3"),
        ("defaults: [config, _self_, override algo: dqn]\nalgo: {lr: 0.5}\n", "", "algo=dqn algo.lr=0.5"),
        ("defaults: [algo: sac, env: task_switching]\n", "algo=dqn", "algo=dqn env=task_switching"),
        ("algo: {name: sac, lr: 0.5}\n", "algo=dqn", "algo=dqn algo.lr=0.5"),
        ("defaults: [base, _self_]\nseed: 3\n", "", "seed=3 algo=sac stop.minutes=2"),
        ("defaults: [experiment: quick]\nseed: 3\nstop: {minutes: 9}\n", "", "seed=3 stop.minutes=1"),
        ("defaults: [experiment: quick]\n", "experiment=null", ""),
        ("stop: {minutes: 9}\n", "experiment=quick", "stop.minutes=1"),
        ("defaults: [lab: a]\n", "lab=b", "seed=8"),
        (
            "defaults: [override hydra/job_logging: none]\nhydra: {run: {dir: out}, job: {chdir: false}}\n",
            "",
            "run.dir=out",
        ),
    ],
)
def test_a_primary_config_of_ones_own(write, text, extra, same):
    write("mine.yaml", text)
    write("base.yaml", "defaults: [config, algo: sac]\nseed: 1\nstop: {minutes: 2}\n")
    write("experiment/quick.yaml", "stop: {minutes: 1}\n")
    write("lab/a.yaml", "# @package _global_\nseed: 7\n")
    write("lab/b.yaml", "# @package _global_\nseed: 8\n")
    assert load(f"--config-dir conf --config-name mine {extra}") == load(same)


def test_a_primary_config_may_be_called_config(write):
    write("config.yaml", "seed: 3\n")
    write("long.yaml", "defaults: [config]\nstop: {minutes: 60}\n")
    assert load("--config-path conf") == load("-cn=config.yaml -cd conf") == load("seed=3")
    assert load("-cp conf -cn long") == load("-cn long -cp conf") == load("seed=3 stop.minutes=60")
    assert "pass --config-name config" in refusal(load, "--config-dir conf")
    assert "Did you mean long?" in refusal(load, "-cp conf -cn lonk")


def test_a_printed_config_is_a_primary_config(write, printed):
    line = "algo=sac policy=lstm env=task_switching +env.kwargs.zip=010 \"run.name='1e5'\""
    write("again.yaml", printed(f"{line} --cfg job"))
    assert load("-cd conf -cn again") == load(line)
    assert (
        list(yaml.safe_load_all(printed("-cd conf -cn again -m seed=1,2 -c job -p algo.name"))) == ["sac"] * 2
    )


def test_a_plug_in_named_in_a_file_is_refused_with_the_file(write):
    write("experiment/mine.yaml", "defaults:\n  - override /hydra/launcher: joblib\n")
    assert "mine.yaml: hydra/launcher=joblib: rlops takes no" in refusal(load, "-cd conf experiment=mine")


def test_hydras_settings_set_ours(write):
    typed = "hydra.run.dir=out hydra.job.name=x hydra/launcher=basic hydra.output_subdir=null"
    assert load(typed) == load("run.dir=out run.name=x")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${hydra:runtime.cwd}/data", "{cwd}/data"),
        ("${oc.env:UNSET_NAME,${hydra:runtime.cwd}}", "{cwd}"),
        ("${hydra:runtime.output_dir}/x", "{cwd}/out/5/x"),
        ("${hydra:runtime.choices.env}-${hydra:runtime.choices.tasks}", "walk-round_robin"),
        ("${hydra:job.name}/${hydra:job.config_name}", "rlops/config"),
        ("${now:%Y}", "{year}"),
        ("\\${now:%Y} \\${hydra:x}", "${{now:%Y}} ${{hydra:x}}"),
    ],
)
def test_hydras_interpolations(write, tmp_path, text, expected):
    write("env/walk.yaml", "defaults: [task_switching]\n")
    config = load(f"-cd conf env=walk seed=5 run.dir=out/${{seed}} '+env.kwargs.x={text}'")
    assert config.env.kwargs["x"] == expected.format(cwd=tmp_path, year=date.today().year)


def test_interpolations_over_a_saved_config(tmp_path):
    save_config(load("algo=sac"), tmp_path / "config.yaml")
    changes = ["+tracking.tags.t=${hydra:runtime.choices.algo}-${hydra:job.name}", "hydra.job.name=x"]
    assert load_saved_config(tmp_path / "config.yaml", changes).tracking.tags == {"t": "sac-x"}


def test_an_env_file_with_a_target(write, tmp_path):
    write("env/maze.yaml", "_target_: pkg.envs.Maze\nsize: 3\nid: 7\nnormalize_obs: true\n")
    plain = "env.target=pkg.envs:Maze env.normalize_obs=true +env.kwargs.id=7"
    assert load("-cd conf env=maze") == load(f"{plain} +env.kwargs.size=3")
    line = "-cd conf env=maze env.size=8 +env.walls.north=true"
    assert load(line) == load(f"{plain} +env.kwargs.size=8 +env.kwargs.walls.north=true")
    assert "Did you mean size?" in refusal(load, "-cd conf env=maze env.sise=8")
    save_config(load(line), tmp_path / "saved.yaml")
    assert load_saved_config(tmp_path / "saved.yaml", shlex.split(line)) == load(line)


def test_a_batched_env_file_with_a_network(write):
    write("env/sim.yaml", "name: batched\n_target_: pkg.Sim\nmodel: {_target_: pkg.Net.load, width: 8}\n")
    plain = "env=batched env.target=pkg:Sim env.model.target=pkg:Net.load +env.model.kwargs.width=9"
    assert load("-cd conf env=sim env.model.width=9") == load(plain)


def test_a_target_on_the_command_line_and_in_a_dict():
    expected = load("env.target=pkg:Maze +env.kwargs.size=3")
    assert load("env.size=3 env._target_=pkg.Maze") == load("+env._target_=pkg.Maze +env.size=3") == expected
    assert load_dict({"env": {"_target_": "pkg.Maze", "size": 3}}) == expected


def test_loading_from_threads_inside_the_callers_hydra(write, tmp_path, monkeypatch):
    write("app.yaml", "mine: 1\n")
    write("experiment/quick.yaml", "stop: {minutes: 1}\n")
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("config", {"not_ours": 1})
    with hydra.initialize_config_dir(str(tmp_path / "conf"), job_name="caller", version_base="1.2"):
        before = GlobalHydra.instance(), GlobalHydra.instance().hydra
        with ThreadPoolExecutor(4) as pool:
            configs = list(pool.map(load, [f"-cd conf experiment=quick seed={seed}" for seed in range(4)]))
        assert [(each.seed, each.stop.minutes) for each in configs] == [(seed, 1) for seed in range(4)]
        assert (GlobalHydra.instance(), GlobalHydra.instance().hydra) == before
        own = hydra.compose("app", return_hydra_config=True)
        assert (own.mine, own.hydra.job.name, own.hydra.runtime.version_base) == (1, "caller", "1.2")
        assert hydra.compose("config") == {"not_ours": 1}
    assert not GlobalHydra.instance().is_initialized()


APP = """
import hydra
from rlops.config.loading import load_config

@hydra.main(config_path="conf", config_name="app", version_base="1.3")
def app(own):
    config = load_config([f"algo={own.algo}", "+env.kwargs.job=${hydra:job.name}"])
    print(config.algo.name, config.env.kwargs["job"], own.job, hydra.compose("app").algo)

app()
"""


def test_loading_inside_a_hydra_main_app(write, tmp_path):
    write("app.yaml", "algo: sac\njob: ${hydra:job.name}\n")
    (tmp_path / "caller.py").write_text(APP)
    done = subprocess.run([sys.executable, "caller.py", "algo=dqn"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("dqn rlops caller sac\n", "")
