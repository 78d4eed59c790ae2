"""The quick form of the crash test: a fault in each phase, and each kind of fault."""

import random

from tests.training.crashes import CrashedRun

PAIRS = [
    ("learning", "raise"),
    ("sampling", "hang"),
    ("saving", "kill"),
    ("evaluation", "exit"),
    ("callback", "exit"),
    ("delivery", "kill"),
    ("delivery", "exit"),
]


def test_a_run_that_crashes_in_each_phase_says_so_and_resumes_from_sound_weights(tmp_path):
    dice, run = random.Random(3), CrashedRun(tmp_path, "dqn")
    try:
        statuses = [run.trial(dice, phase, fault) for phase, fault in PAIRS]
    finally:
        run.clean_up()
    assert statuses == ["failed", "stopped", "killed", "finished", "failed", "finished", "finished"]
