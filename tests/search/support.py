"""Searches whose trials are a formula, so that the decisions can be checked without training."""

import tempfile
from pathlib import Path

from rlops.cli.launch import config_for
from rlops.plan.model import Capacity, Node
from rlops.runs.folder import RunFolder
from rlops.search.checks import check_study
from rlops.search.orders import Ending
from rlops.search.study import study_for
from rlops.search.trial_queue import TrialQueue

MACHINE = Capacity((Node(4),))
STEPS = 81920


def study_of(settings):
    study = study_for(["-m", "env.id=Acrobot-v1", f"stop.env_steps={STEPS}", *settings.split()], config_for)
    check_study(study)
    return study


def queue_of(study, capacity=MACHINE, is_local=True):
    folder = RunFolder(Path(tempfile.mkdtemp(dir=".")))
    own_node = {"CPU": capacity.cpus, "GPU": capacity.gpus} if is_local else None
    return TrialQueue(study, folder, capacity, "parent", lambda _: study.state.write(folder), own_node)


def play(queue, score_of, most=10_000):
    """Runs trials one at a time. `score_of(config, share)` is a trial's score; None makes it fail."""
    for _ in range(most):
        if not (trial := queue.take()):
            break
        order = queue.start(trial)
        queue.end(trial, _run(queue, trial, order, score_of))
    return queue


def _run(queue, trial, order, score_of):
    config = order.config
    if score_of(config, 0) is None:
        return Ending(1, None)
    until = order.until or 1
    for share in sorted({*order.rungs, until, *(step / 20 for step in range(1, int(20 * until) + 1))}):
        score = score_of(config, share)
        reached = config.stop.score is not None and score >= config.stop.score
        is_cut = not reached and (
            share == order.until or (share in order.rungs and not queue.passes(trial, score))
        )
        if reached or is_cut or share == 1:
            outcome = {"was_cut_short": is_cut, "reached_goal": reached}
            return Ending(0, {"env_steps": round(share * STEPS), "score": score} | outcome)
    raise AssertionError("the trial has no end")
