"""What a search tries, prunes and names, on trials whose scores are known."""

import json
import math
import shutil
from dataclasses import asdict, replace
from random import Random
from statistics import fmean

import pytest
from scipy import stats

from rlops.backends.notice import EXIT_EVICTED
from rlops.cli.launch import config_for, main
from rlops.config.composition import group_options
from rlops.config.experiment_file import experiment_text
from rlops.config.loading import load_config
from rlops.config.schema import SearchConfig
from rlops.errors import ConfigError
from rlops.plan.model import Capacity, Node
from rlops.search.orders import Ending
from rlops.search.ranking import judge
from rlops.search.reports import write_report
from rlops.search.reports.search import best_arguments
from rlops.search.state import START, Candidate, SearchState
from rlops.search.study import study_for
from tests.commands import ROOT
from tests.search.support import STEPS, play, queue_of, study_of

LR = "algo.lr=1e-6 algo.lr=tag(log,interval(1e-6,1e-1))"


def peak(config, share):
    """Rises with time, and is highest with a learning rate of 0.001."""
    return share * (10 - abs(math.log10(config.algo.lr) + 3)) + config.seed / 1000


def reported(study, score_of):
    folder = play(queue_of(study), score_of).folder
    report = write_report(study, folder, "parent")
    return report, json.loads((folder.path / "summary.json").read_text()), folder.path


def test_tpe_closes_in_on_the_peak_prunes_and_writes_the_winner():
    study = study_of(f"search=tpe search.trials=24 {LR}")
    report, summary, folder = reported(study, peak)
    misses = [abs(math.log10(float(each.settings["algo.lr"])) + 3) for each in study.state.candidates[1:]]
    # Drawn at random, they would miss by 1.3 decades on average.
    assert fmean(misses[12:]) < 0.7
    assert summary["env_steps"]["unpruned"] == 24 * STEPS
    assert summary["env_steps"]["trials"] < 0.7 * 24 * STEPS
    best = load_config(best_arguments(folder))
    assert abs(math.log10(best.algo.lr) + 3) == min(misses) and best.env.id == "Acrobot-v1"
    assert report.has_succeeded and "It is better than the start" in summary["conclusion"]
    assert {each["seed"] for each in summary["trials"] if each["is_rerun"]} == {1, 2, 3, 4, 5}
    assert (folder / "settings.png").stat().st_size > 10_000


@pytest.mark.parametrize("search", ["tpe search.trials=8", "pbt search.trials=4 search.fresh_seeds=0"])
def test_a_search_that_is_resumed_after_every_trial_makes_the_same_decisions(search):
    whole, broken = (study_of(f"search={search} {LR}") for _ in range(2))
    play(queue_of(whole), peak)
    for _ in range(sum(trial.launches for trial in whole.state.trials) + 1):
        folder = play(queue_of(broken), peak, most=1).folder
        broken.state.write(folder)
        broken.state = SearchState.read(folder)
    assert json.dumps(broken.state.to_dict()) == json.dumps(whole.state.to_dict())


def test_a_trial_is_pruned_unless_it_is_in_the_best_third_so_far():
    study = study_of("search=grid +env.kwargs.x=3,1,5,4,9 search.fresh_seeds=0 score.mode=min")
    play(queue_of(study), lambda config, _: -config.env.kwargs["x"])
    ends = [(trial.status, trial.env_steps / STEPS) for trial in study.state.trials]
    # 4 passes the first rung, where two thirds lie below 3.67, and not the second, where they lie below 4.33.
    assert ends == [("finished", 1), ("pruned", 0.1), ("finished", 1), ("pruned", 0.3), ("finished", 1)]


def test_a_sweep_ranks_by_the_score_and_groups_its_seeds():
    study = study_of("+env.kwargs.toll=2,1 seed=0,1 score.metric=info/paid score.mode=min")
    folder = play(queue_of(study), lambda config, _: 4 * config.env.kwargs["toll"] + config.seed).folder
    lines = write_report(study, folder, "parent").lines
    jobs = json.loads((folder.path / "sweep.json").read_text())["jobs"]
    assert [(job["rank"], job["score"]) for job in jobs] == [(1, 4), (2, 5), (3, 8), (4, 9)]
    assert list(jobs[0]) == [
        *("rank", "settings", "status", "run_dir", "score", "return_mean", "env_steps", "mlflow_run_id")
    ]
    assert lines[0].startswith("rank  score  return")
    assert [(line.split()[0], line.split()[-1]) for line in lines[-2:]] == [
        ("4.5", "env.kwargs.toll=1"),
        ("8.5", "env.kwargs.toll=2"),
    ]


def test_seeds_are_grouped():
    scores = {(1, 0): 9, (1, 1): 0, (2, 0): 6, (2, 1): 5}
    study = study_of("search=grid +env.kwargs.x=1,2 seed=0,1 search.prune_after=1 search.finalists=1")
    report, summary, _ = reported(
        study, lambda config, _: scores.get((config.env.kwargs.get("x"), config.seed), 0)
    )
    assert [line.split()[1::3] for line in report.lines[1:3]] == [["5.5", "2,3"], ["4.5", "0,1"]]
    assert min(each["seed"] for each in summary["trials"] if each["is_rerun"]) == 2


def test_under_a_goal_the_quickest_wins_and_not_the_highest():
    curves = {None: lambda share: share, 1: lambda share: 100 * (share > 0.58), 2: lambda share: 20 * share}
    study = study_of("search=grid +env.kwargs.x=1,2 stop.score=5 search.prune_after=1")
    _, summary, _ = reported(study, lambda config, share: curves[config.env.kwargs.get("x")](share))
    assert summary["fresh_seeds"]["measure"] == "env_steps"
    assert [each["mean"] / STEPS for each in summary["fresh_seeds"]["configs"]] == [0.25, 0.6, 1]
    assert summary["best"]["settings"] == {"env.kwargs.x": "2"}


def verdict_on(config, columns):
    state = SearchState({}, [0], [Candidate({}) for _ in columns])
    for candidate, scores in enumerate(columns):
        for seed, score in enumerate(scores):
            trial = state.add_trial(candidate, seed, is_rerun=True)
            trial.status, trial.score = "finished" if score is not None else "failed", score
    return judge(config, state)


def test_the_intervals_are_scipys():
    start, better, worse = [1, 2, 4, 3], [9, 5, 14, 8], [0, 1, 0, 2]
    verdict = verdict_on(load_config([]), [start, better, worse])
    assert verdict.reruns[0].interval == pytest.approx(stats.ttest_1samp(better, 0).confidence_interval())
    expected = stats.ttest_ind(better, start, equal_var=False).confidence_interval(1 - 0.05 / 2)
    assert (verdict.gain, verdict.gain_interval) == (6.5, pytest.approx(expected))


def test_noise_passes_for_a_gain_in_at_most_one_search_of_forty():
    random, config = Random(0), load_config([])
    verdicts = [
        verdict_on(config, [[random.gauss() for _ in range(5)] for _ in range(4)]) for _ in range(2000)
    ]
    assert 0 < sum(each.is_better for each in verdicts) <= 2000 / 40


def test_a_config_that_fails_on_a_fresh_seed_cannot_win():
    verdict = verdict_on(load_config([]), [[1, 2, 1], [90, None, 91]])
    assert verdict.reruns[0].candidate == START and not verdict.is_better


def test_a_small_space_ends_the_search_and_a_failure_does_not():
    study = study_of("search=tpe policy.activation=tanh,relu,elu search.fresh_seeds=0")
    report, summary, _ = reported(
        study, lambda config, _: {"tanh": 1, "relu": 2}.get(config.policy.activation)
    )
    assert len(summary["trials"]) == 3 and report.tags["best_settings"] == "policy.activation=relu"


def test_a_search_whose_env_is_broken_gives_up_and_tries_those_trials_again_when_resumed():
    study = study_of(f"search=random search.trials=6 search.fresh_seeds=0 {LR}")
    report, summary, _ = reported(study, lambda *_: None)
    assert len(summary["trials"]) == 3 and not report.has_succeeded
    assert reported(study, peak)[0].has_succeeded
    assert [trial.launches for trial in study.state.trials] == [2, 2, 2, 1, 1, 1]


def test_pbt_replaces_the_worst_and_its_best_config_repeats_the_schedule():
    study = study_of(
        f"search=pbt search.trials=4 search.generations=8 search.fresh_seeds=0 {LR} algo.gamma=0.9,0.99"
    )
    _, summary, folder = reported(study, peak)
    copies = [trial for trial in study.state.trials if trial.copied_from]
    assert [trial.copied_from[1] for trial in copies] == [STEPS * part // 8 for part in range(1, 8)]
    assert sum(trial.status == "finished" for trial in study.state.trials) == 4
    assert summary["env_steps"]["trials"] == 4 * STEPS
    schedule = json.loads((folder / "schedule.json").read_text())["schedule"]
    points = dict(load_config(best_arguments(folder)).algo.lr)
    assert len(schedule) > 1
    for now, later in zip(schedule, [*schedule[1:], None], strict=True):
        last = later["env_steps"] - 1 if later else now["env_steps"]
        assert points[now["env_steps"]] == points[last] == float(now["settings"]["algo.lr"])


def test_a_lost_trial_starts_again_and_a_stopped_one_waits_for_the_resume():
    study = study_of("seed=0,1")
    queue = queue_of(study)
    first, second = queue.take(), queue.take()
    assert not queue.start(first).is_relaunch and not queue.start(second).is_relaunch
    queue.lose(first, "node died")
    second.mlflow_run_id = "of an earlier launch"
    queue.end(second, Ending(143, None))
    assert second.mlflow_run_id == "of an earlier launch"
    assert queue.take() is first and queue.start(first).is_relaunch and queue.take() is None
    assert [trial.launches for trial in play(queue_of(study), lambda *_: 1).state.trials] == [3, 2]


def test_an_evicted_trial_goes_on_however_often_that_happens():
    queue = queue_of(study_of("seed=0,1"))
    first = queue.take()
    for _ in range(10):
        queue.start(first)
        queue.end(first, Ending(EXIT_EVICTED, {"env_steps": 512}))
        assert queue.take() is first and first.env_steps == 512


@pytest.mark.parametrize(
    ("settings", "node", "expected"),
    [
        ("parallel=vector", Node(4), [(1, 0)]),
        ("parallel=workers parallel.workers=8", Node(2), [(2, 0)]),
        ("gpu=learner gpu.learner=0.5", Node(16, 2), [(1, 0.5)]),
        ("cluster=ray parallel=workers parallel.workers=2", Node(4), [(0, 0), (1, 0), (1, 0)]),
        ("cluster=ray gpu=learner gpu.learner=0.5", Node(16, 2), [(1, 0.5)]),
    ],
)
def test_a_trial_asks_for_the_resources_of_its_plan(settings, node, expected):
    queue = queue_of(study_of(f"seed=0,1 {settings}"), Capacity((node,)), is_local="cluster" not in settings)
    assert [(each["CPU"], each["GPU"]) for each in queue.bundles(queue.take())] == expected


@pytest.mark.parametrize(
    ("settings", "capacity", "expected"),
    [
        ("seed=range(12) cluster.max_jobs=3", Capacity((Node(4),)), 3),
        ("seed=range(12) cluster=kuberay", Capacity((), elastic=True), 8),
        ("search=tpe search.trials=12", Capacity((Node(64),)), 3),
        (
            "cluster=ray parallel=workers parallel.workers=3 cluster.pip=[a],[b],[c]",
            Capacity((Node(4), Node(4))),
            2,
        ),
    ],
)
def test_how_many_trials_are_handed_to_tune_at_once(settings, capacity, expected):
    assert len(list(iter(queue_of(study_of(settings), capacity).take, None))) == expected


@pytest.mark.parametrize(
    "settings",
    [
        *(f"experiment={name}" for name in group_options("experiment")),
        "env=task_switching tasks=phases tasks.steps=10 policy=gru seed=3 +env.kwargs.x='\\${a}'",
        "env=multi_agent +policies.red.agents=[red_*] gpu=learner stop.return_mean=null",
    ],
)
def test_an_experiment_file_gives_its_config_back(tmp_path, settings):
    config = load_config(settings.split())
    (tmp_path / "experiment").mkdir()
    for path in ("best.yaml", "experiment/best.yaml"):
        (tmp_path / path).write_text(
            experiment_text(replace(config, search=SearchConfig(name="sweep")), "a\nb: c")
        )
    for way in ("--config-name=best", "experiment=best"):
        assert asdict(load_config(["--config-dir=.", way])) == asdict(config)


def test_an_experiment_file_asks_for_a_secret_again(tmp_path):
    (tmp_path / "best.yaml").write_text(
        text := experiment_text(load_config(["+env.kwargs.api_key=hunter22"]), "")
    )
    assert "hunter22" not in text
    with pytest.raises(ConfigError, match=r"env\.kwargs\.api_key is \?\?\?"):
        load_config(best_arguments(tmp_path))


def test_a_stored_search_goes_on(tmp_path, capsys):
    shutil.copytree(ROOT / "tests/fixtures/search-format-1", tmp_path / "search")
    assert main(["resume=search", "dry_run=true"]) == 0 and "of 2 configs" in capsys.readouterr().out
    study = study_for(["resume=search", "search.trials=3"], config_for)
    _, summary, _ = reported(study, lambda *_: 17)
    assert [trial.launches for trial in study.state.trials] == [1, 1, 1]
    assert [each["score"] for each in summary["trials"]] == [pytest.approx(16.9, abs=0.05)] * 2 + [17]


def test_a_stored_search_with_numbers_and_an_array_goes_on(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/search-format-2", tmp_path / "search")
    study = study_for(["resume=search", "search.trials=3"], config_for)
    _, summary, _ = reported(study, lambda *_: 0)
    scores = [each["score"] for each in summary["trials"]]
    configs = [study.config_of(each) for each in study.state.candidates[1:]]
    assert scores == [configs[0].algo.lr, configs[1].algo.lr, 0]
    assert configs[2].env.kwargs["weights"].load().tolist() == [[1, 0], [0, 1]]


def test_a_stored_sweep_tries_its_failed_run_again(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/sweep-format-1", tmp_path / "sweep")
    study = study_for(["resume=sweep"], config_for)
    assert [(job.env.id, job.algo.lr) for job in study.jobs] == [("CartPole-v1", 1e-4), ("Missing-v0", 1e-4)]
    play(queue_of(study), lambda *_: 17)
    found = [(trial.status, trial.launches, round(trial.score)) for trial in study.state.trials]
    assert found == [("finished", 1, 19), ("finished", 2, 17)]
