"""What a search finds from a poor start, and what it costs."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import table
from rlops.search.ranking import Rerun

PRESET = "experiment=acrobot_ppo"
SEARCHES = {
    "tpe": f"{PRESET} algo.lr=1e-5 algo.gamma=0.9 algo.num_epochs=1 algo.entropy_coeff=0.05 search=tpe",
    "pbt": f"{PRESET} algo.lr=1e-5 algo.lr=tag(log,interval(1e-6,1e-2)) search=pbt search.trials=4",
}
# The seeds on which a search with seed=0 runs its finalists again.
FRESH_SEEDS = "seed=1,2,3,4,5"


def sweep(folder: Path, settings: str, file: str):
    """A file of its report, and its minutes."""
    store = f"tracking.uri=sqlite:///{folder.parent.absolute() / 'mlflow.db'}"
    started = time.monotonic()
    with folder.with_suffix(".log").open("w") as log:
        command = [
            sys.executable,
            "-m",
            "rlops.launch",
            "-m",
            *shlex.split(settings),
            f"run.dir={folder}",
            store,
        ]
        subprocess.run(command, stdout=log, stderr=log, check=True)
    return json.loads((folder / file).read_text()), (time.monotonic() - started) / 60


def estimate(values):
    rerun = Rerun(0, values)
    return "{:.1f} ({:.1f} to {:.1f})".format(rerun.mean, *rerun.interval)


def search(options):
    folder = options.results / f"search-{time.strftime('%Y%m%d-%H%M%S')}"
    folder.mkdir(parents=True)
    rows = []
    for name in options.only or [*SEARCHES, "preset"]:
        if name == "preset":
            summary, minutes = sweep(folder / name, f"{PRESET} {FRESH_SEEDS}", "sweep.json")
            rows.append(
                [name, "", estimate([job["score"] for job in summary["jobs"]]), "", "", f"{minutes:.1f}"]
            )
            continue
        summary, minutes = sweep(folder / name, SEARCHES[name], "summary.json")
        configs, steps = summary["fresh_seeds"]["configs"], summary["env_steps"]
        start = next(each for each in configs if each["is_start"])
        share = f" ({steps['trials'] / steps['unpruned']:.0%} of unpruned)" if steps["unpruned"] else ""
        spent = [f"{steps['trials']:,}{share}", f"{steps['fresh_seeds']:,}", f"{minutes:.1f}"]
        rows.append([name, estimate(start["values"]), estimate(configs[0]["values"]), *spent])
    table(
        "Search on Acrobot",
        ["Search", "Start", "Best", "Steps of the trials", "Steps on fresh seeds", "Minutes"],
        rows,
    )
