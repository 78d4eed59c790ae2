"""search.json: what a sweep or a search has tried and has yet to run. It is all that resuming needs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from rlops.config.tree import as_text
from rlops.migrations import SEARCH_VERSION, require_format
from rlops.runs.folder import RunFolder, write_json
from rlops.search.ranges import Settings

# In a search, the candidate that is the starting config.
START = 0

Status = Literal["waiting", "running", "paused", "finished", "pruned", "stopped", "failed"]


@dataclass
class Candidate:
    """A config to try."""

    settings: Settings
    """What sets it apart."""
    job: int | None = None
    """Its place among the study's listed configs. None: it is the starting config with `settings`."""
    schedule_of: int | None = None
    """Under PBT: the trial whose history it repeats."""

    @property
    def texts(self) -> dict[str, str]:
        """Its settings as they are shown."""
        return {key: as_text(value) for key, value in self.settings.items()}

    @property
    def label(self) -> str:
        if self.schedule_of is not None:
            return f"the schedule of trial {self.schedule_of}"
        named = " ".join(f"{key}={value}" for key, value in self.texts.items())
        return named or ("the start" if self.job is None else f"job {self.job}")


@dataclass
class Trial:
    """One run of a candidate."""

    index: int
    candidate: int
    seed: int
    is_rerun: bool = False
    """It runs a finalist, or the start, on a fresh seed."""
    dir: str | None = None
    """None: the folder named `index` in the search's."""
    status: Status = "waiting"
    launches: int = 0
    rungs: list[float] = field(default_factory=list)
    """Its score at each point where it could have been pruned."""
    until: float | None = None
    """The share of a whole run at which it ends: where it was pruned, or its generation's end."""
    copied_from: tuple[int, int] | None = None
    """Under PBT: the trial whose checkpoint it starts from, and that one's env steps."""
    env_steps: int | None = None
    score: float | None = None
    return_mean: float | None = None
    reached_goal: bool = False
    mlflow_run_id: str | None = None

    @property
    def is_open(self) -> bool:
        return self.status in ("waiting", "running", "stopped")

    def path(self, folder: RunFolder) -> Path:
        return Path(self.dir or folder.path / str(self.index))

    def log_file(self, folder: RunFolder) -> Path:
        return folder.path / f"{self.index}.log"


@dataclass
class SearchState:
    """The content of search.json."""

    space: dict[str, str]
    """Each key's range, as it was typed."""
    seeds: list[int]
    """Each candidate runs on all of these."""
    candidates: list[Candidate] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    generation: int = 0
    """Under PBT: how many have begun."""
    launches: int = 0

    @property
    def has_trials_to_run(self) -> bool:
        return any(trial.is_open or trial.status == "paused" for trial in self.trials)

    def add(self, candidate: Candidate, seeds: list[int] | None = None) -> list[Trial]:
        self.candidates.append(candidate)
        return [
            self.add_trial(len(self.candidates) - 1, seed)
            for seed in (self.seeds if seeds is None else seeds)
        ]

    def add_trial(self, candidate: int, seed: int, is_rerun: bool = False) -> Trial:
        self.trials.append(trial := Trial(len(self.trials), candidate, seed, is_rerun))
        return trial

    def by_candidate(self, reruns: bool = False) -> dict[int, list[Trial]]:
        groups: dict[int, list[Trial]] = {}
        for trial in self.trials:
            if trial.is_rerun == reruns:
                groups.setdefault(trial.candidate, []).append(trial)
        return groups

    def label(self, trial: Trial) -> str:
        label = self.candidates[trial.candidate].label
        return f"{label} seed={trial.seed}" if trial.is_rerun or len(self.seeds) > 1 else label

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": SEARCH_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "SearchState":
        own = {name: value for name, value in data.items() if name != "format_version"}
        own["candidates"] = [Candidate(**each) for each in data["candidates"]]
        own["trials"] = [Trial(**each) for each in data["trials"]]
        return cls(**own)

    def write(self, folder: RunFolder) -> None:
        write_json(folder.search, self.to_dict())

    @classmethod
    def read(cls, folder: RunFolder) -> "SearchState":
        data = json.loads(folder.search.read_bytes())
        require_format(folder.search, data.get("format_version"), SEARCH_VERSION)
        return cls.from_dict(data)
