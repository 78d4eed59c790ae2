"""The crash test. Its long form: `python -m tests.training.crashes --trials 200 --seed 1`.

Each launch gets a raise, an exit, a hang or a kill at a random point of one phase. The next one resumes it.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from rlops.models.policy_set import read_policy_set
from rlops.runs import checkpoints
from rlops.runs.folder import RunFolder
from rlops.tracking.client import MlflowStore
from rlops.tracking.delivery import send_rest
from tests.commands import ROOT
from tests.tracking.server import wait_until
from tests.training.crashing import digest
from tests.training.drills import BATCH, SMALL, Drill, lines_of, wait_until_gone

FILE = Path(__file__).with_name("crashing.py")
ITERATIONS = 6
# The range of the calls of `strike` that a launch is sure to reach.
POINTS = {
    "sampling": (BATCH, ITERATIONS * BATCH),
    "learning": (1, ITERATIONS - 1),
    "evaluation": (1, 40),
    "callback": (1, ITERATIONS + 3),
    "saving": (1, 100),
    "delivery": (1, 20),
}
FAULTS = ("raise", "exit", "hang", "kill")
CODES = {"finished": 0, "failed": 1, "stopped": 143, "killed": -signal.SIGKILL}
ALGOS = {
    "ppo": SMALL,
    "dqn": (
        *("algo=dqn", f"algo.steps_per_round={BATCH}", "algo.train_batch_size=32"),
        *("algo.num_steps_sampled_before_learning_starts=32", "algo.training_intensity=1"),
    ),
}
_IN_SENDER = """
import sys
if "rlops.tracking.sender" in sys.orig_argv:
    from tests.training.injection import strike_at_files
    strike_at_files("delivery", "mlflow-artifacts")
"""


def true_statuses(phase, fault, signalled):
    if phase in ("evaluation", "delivery"):
        return {"stopped"} if signalled else {"finished"}
    if fault == "kill":
        return {"killed"}
    if signalled:
        # A save is not broken off by a signal, and may have been the last one.
        return {"stopped"} | ({"finished"} if phase == "saving" else set())
    if phase == "saving":
        # Training goes on after a failed save, unless that was the last.
        return {"failed", "finished"}
    return {"finished"} if phase == "sampling" else {"failed"}


class CrashedRun(Drill):
    """One run, which each launch must take up where the last one's checkpoint left it."""

    def __init__(self, folder, algo):
        super().__init__(folder)
        (self.post / "sitecustomize.py").write_text(_IN_SENDER)
        self.first = (
            *ALGOS[algo],
            *(f"env.target={FILE}:Crashing", f"+algo.losses.extra={FILE}:loss", f"run.dir={self.run.path}"),
            *("parallel.envs_per_worker=2", "watchdog.stall_s=2", "checkpoint.keep=1", "policy.hidden=[16]"),
            *(f"evaluation.every_steps={2 * BATCH}", "evaluation.episodes=4"),
        )
        self.saved = (0, None)
        """The steps and the digest of the last checkpoint."""

    def trial(self, dice, phase, fault):
        order = {"phase": phase, "fault": fault, "at": dice.randint(*POINTS[phase])}
        signalled = fault == "hang" and phase != "delivery" and dice.random() < 0.4
        (self.folder / "fault.json").write_text(json.dumps(order))
        command = self.go_on(dice.random() < 0.5)
        wait_until(lambda: command.code is not None or not (self.folder / "fault.json").exists())
        if signalled:
            os.kill(command.pid, signal.SIGTERM)
        wait_until(lambda: command.code is not None)
        story = f"{order}, signalled: {signalled}\n{command.stdout}\n{command.stderr}"
        assert not (self.folder / "fault.json").exists(), story
        status = wait_until(lambda: self.run.result.exists() and self.result, 30)["status"]
        assert status in true_statuses(phase, fault, signalled) and command.code == CODES[status], story
        if status == "failed":
            words = {"raise": "injected|could not be written", "exit": "SystemExit", "hang": "hung"}[fault]
            assert any(each in self.result["reason"] for each in words.split("|")), story
        self.check_weights(status, story)
        self.check_mlflow(status, story)
        return status

    def go_on(self, awaits_scores=False):
        (self.folder / "record.jsonl").unlink(missing_ok=True)
        self.goal = self.saved[0] + ITERATIONS * BATCH
        callbacks = ",".join(f"{FILE}:{name}" for name in ["Record", "AwaitsScores"][: 1 + awaits_scores])
        return self.launch(
            *((f"resume={self.run.path}",) if self.commands else self.first),
            *(f"stop.env_steps={self.goal}", f"callbacks=[{callbacks}]"),
            environment={"PYTHONPATH": f"{self.post}:{ROOT}"},
        )

    def check_weights(self, status, story):
        (_, *started), *record = lines_of(self.folder / "record.jsonl")
        assert tuple(started) == self.saved or started[0] == self.saved[0] == 0, story
        history = dict([started, *(each[1:] for each in record)])
        reached, reported = max(history), max([started[0], *(n for e, n, _ in record if e == "checkpoint")])
        if self.result["checkpoint"]:
            last = checkpoints.find(self.run)
            self.saved = (last.env_steps, digest(read_policy_set(last.path)))
            assert str(last.path) == self.result["checkpoint"] and history[last.env_steps] == self.saved[1], (
                story
            )
        assert self.saved[0] >= reported if status == "killed" else self.saved[0] == reached, story
        assert self.result["env_steps"] == self.saved[0], story
        assert status != "finished" or reached == self.goal, story

    def check_mlflow(self, status, story):
        """All is there, or the job has said how to send the rest."""
        wait_until_gone(self.command.descendants())
        if "tracking send" in self.command.stderr or status == "killed":
            with suppress(Timeout):
                send_rest(self.run, MlflowStore(self.uri))
        assert self.has_status(status), story
        mirror = RunFolder(Path(self.tracked().info.artifact_uri.removeprefix("file://")))
        assert json.loads(mirror.result.read_bytes())["status"] == status, story
        assert not self.saved[0] or checkpoints.find(mirror).env_steps == self.saved[0], story

    def finish(self):
        self.go_on().wait()
        self.check_weights("finished", self.command.stderr)


def every_pair(dice):
    """Each phase with each fault, shuffled, and again."""
    while True:
        pairs = list(itertools.product(POINTS, FAULTS))
        yield from dice.sample(pairs, len(pairs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    dice, outcomes, began = random.Random(options.seed), Counter(), time.monotonic()
    pairs = enumerate(itertools.islice(every_pair(dice), options.trials), 1)
    while some := list(itertools.islice(pairs, 12)):
        run = CrashedRun(Path(tempfile.mkdtemp(prefix="rlops-crash-")), dice.choice(list(ALGOS)))
        try:
            for number, (phase, fault) in some:
                outcomes[status := run.trial(dice, phase, fault)] += 1
                print(
                    f"{number:4} {time.monotonic() - began:5.0f} s  {phase:10} {fault:5} {status}", flush=True
                )
            run.finish()
            shutil.rmtree(run.folder)
        except Exception:
            outcomes["wrong"] += 1
            print(f"Wrong, in {run.folder}:\n{traceback.format_exc()}", flush=True)
        finally:
            run.clean_up()
    print(dict(outcomes))
    return bool(outcomes["wrong"])


if __name__ == "__main__":
    raise SystemExit(main())
