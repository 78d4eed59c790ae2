"""A sweep or a search as the command line describes it, or as an earlier launch left it."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

from rlops.config.composition import compose, split_choices
from rlops.config.loading import resume_source
from rlops.config.overrides import SWEEP_FLAGS, CommandLine, Override, parse_command_line
from rlops.config.ranges import Choices, Range, parse_range
from rlops.config.resume import config_for_resume
from rlops.config.schema import Config, SearchConfig
from rlops.config.secrets import redact_text
from rlops.config.stored import flatten, load_saved_config, with_settings
from rlops.config.sweeps import expand_sweep, is_swept, shared_flags
from rlops.config.targets import is_code_key
from rlops.config.tree import setting
from rlops.config.validation import fields, hint_at, kinds
from rlops.errors import ConfigError
from rlops.runs.folder import RUNS_ROOT, RunFolder, cache_folder
from rlops.search.state import Candidate, SearchState
from rlops.tracking.fetch import open_run

ConfigFor = Callable[[list[str]], Config]
Check = Callable[[Candidate], object]
"""Raises a ConfigError for a candidate that cannot run."""

_GRID_KEYS = 2
# Any other change would leave trials that cannot be compared with the earlier ones.
_MAY_CHANGE = (
    *("cluster.", "tracking.uri", "run.dir", "resume", "dry_run", "secrets.", "watchdog."),
    *("search.trials", "search.finalists", "search.fresh_seeds"),
)


@dataclass
class Study:
    """A sweep or a search, with all that it takes to make each candidate's config."""

    config: Config
    """A search's starting config, or a sweep's first. Its `run.dir` is the folder of the whole."""
    state: SearchState
    jobs: Sequence[Config] = ()
    """The configs of a sweep or a grid, which are all known beforehand."""
    compose: Callable[[dict[str, str]], Config] | None = None
    """At the first launch: the config that the command line would give with these settings."""

    @property
    def is_sweep(self) -> bool:
        return self.config.search.name == "sweep"

    @cached_property
    def ranges(self) -> dict[str, Range]:
        return _ranges(self.config, self.state.space, parse_command_line([]))

    def draw(self, random: Random) -> dict[str, str]:
        return {key: each.at(random.random()) for key, each in self.ranges.items()}

    def config_of(self, candidate: Candidate) -> Config:
        if candidate.job is not None:
            return replace(self.jobs[candidate.job], search=SearchConfig())
        return with_settings(replace(self.config, search=SearchConfig(), resume=None), candidate.settings)


def job_file(folder: RunFolder, index: int) -> Path:
    return folder.path / "jobs" / f"{index}.yaml"


def start_arguments(args: list[str]) -> list[str] | None:
    """Those of the starting config, if `args` ask for a search: all but the ranges."""
    line = parse_command_line(args)
    if not line.sweep:
        return None
    fixed = replace(line, overrides=tuple(each for each in line.overrides if not is_swept(each)))
    if compose(split_choices(fixed)[0], fixed)["search"]["name"] in ("none", "sweep"):
        return None
    return [*shared_flags(line), *map(str, fixed.overrides)]


def study_for(args: list[str], config_for: ConfigFor, config: Config | None = None) -> Study:
    """`config` is that of `args`, if they have no -m."""
    line = parse_command_line(args)
    if resume_source(args) and not any(map(is_swept, line.overrides)):
        single = [arg for arg in args if arg not in SWEEP_FLAGS]
        if (config := config or config_for(single)).search.is_on:
            return _resumed(config, single)
    args = ["-m", *args]
    start = start_arguments(args)
    return _sweep(expand_sweep(args) or [], config_for) if start is None else _search(line, start, config_for)


def _sweep(jobs: list[list[str]], config_for: ConfigFor) -> Study:
    configs = [config_for(args) for args in jobs]
    first, state = configs[0], SearchState({}, [])
    if any(config.search.name not in ("none", "sweep") and not config.resume for config in configs):
        raise ConfigError("search cannot be swept. Run one search for each value.")
    folders = Counter(config.run.dir for config in configs)
    for index, (settings, config) in enumerate(zip(_varying(jobs), configs, strict=True)):
        (trial,) = state.add(Candidate(settings, index), [config.seed])
        if config.run.dir and len(folders) > 1:
            trial.dir = config.run.dir if folders[config.run.dir] == 1 else f"{config.run.dir}/{index}"
    name = first.run.name if len({config.run.name for config in configs}) == 1 else None
    run = replace(
        first.run, name=name, dir=(first.run.dir if len(folders) == 1 else None) or _new_folder("sweep")
    )
    return Study(replace(first, run=run, search=SearchConfig(name="sweep")), state, configs)


def _varying(jobs: list[list[str]]) -> list[dict[str, str]]:
    """For each job, the overrides that differ between jobs. All have the same keys at the same positions."""
    varying = [index for index, column in enumerate(zip(*jobs, strict=True)) if len(set(column)) > 1]
    pairs = ((redact_text(args[index].lstrip("+")).partition("=") for index in varying) for args in jobs)
    return [{key: value for key, _, value in each} for each in pairs]


def _search(line: CommandLine, start: list[str], config_for: ConfigFor) -> Study:
    def composed(settings: dict[str, str]) -> Config:
        return config_for([*start, *(f"++{key}={text}" for key, text in settings.items())])

    config = config_for(start)
    if config.resume:
        raise ConfigError("A search is resumed with the ranges that it had. Leave them out.")
    last = {each.key: each for each in line.overrides}
    space = {key: each.text for key, each in last.items() if is_swept(each)}
    seeds = _seeds(space.pop("seed"), line, composed) if "seed" in space else [config.seed]
    space = space or _default_space(config)
    ranges = _ranges(config, space, line)
    # glob() needs the user's config folders, which a cluster or a later launch may not have.
    space |= {
        key: ",".join(each.values)
        for key, each in ranges.items()
        if isinstance(each, Choices) and "glob(" in space[key]
    }
    state = SearchState(space, seeds, [Candidate({})])
    jobs: list[Config] = []
    if config.search.points:
        axes = (f"++{key}={','.join(each.grid(config.search.points))}" for key, each in ranges.items())
        for args in expand_sweep(["-m", *axes]) or []:
            settings = {each.key: each.text for each in parse_command_line(args).overrides}
            state.add(Candidate(settings, len(jobs)))
            jobs.append(composed(settings))
    run = replace(config.run, dir=config.run.dir or _new_folder("search"))
    return Study(replace(config, run=run), state, jobs, composed)


def _seeds(text: str, line: CommandLine, composed: Callable[[dict[str, str]], Config]) -> list[int]:
    seeds = parse_range(Override("", "seed", text), line)
    if not isinstance(seeds, Choices):
        raise ConfigError(f"{setting('seed', text)}: list the seeds that each config runs on, as seed=0,1,2.")
    return [composed({"seed": seed}).seed for seed in seeds.values]


def _default_space(config: Config) -> dict[str, str]:
    keys = list(config.algo.search_space)
    if config.search.name == "grid":
        keys = keys[:_GRID_KEYS]
    elif config.search.name == "pbt":
        # Only these can follow a schedule, and so be repeated from best.yaml.
        keys = [key for key in keys if list in kinds(fields(type(config.algo)).get(key))]
    return {f"algo.{key}": config.algo.search_space[key] for key in keys}


def _ranges(config: Config, space: dict[str, str], line: CommandLine) -> dict[str, Range]:
    def takes_whole_numbers(key: str) -> bool:
        section, _, name = key.partition(".")
        hint: Any = fields(type(config.algo)).get(name) if section == "algo" else None
        if section in fields(Config) and section != "algo":
            hint = hint_at(Config, tuple(key.split(".")))
        return int in kinds(hint) and float not in kinds(hint)

    return {
        key: parse_range(Override("", key, text), line, takes_whole_numbers(key))
        for key, text in space.items()
    }


def _new_folder(kind: str) -> str:
    return str(RUNS_ROOT.absolute() / f"{kind}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def _resumed(config: Config, args: list[str]) -> Study:
    assert config.resume
    folder = open_run(config.resume, config.tracking.uri)
    if not folder.search.is_file():
        raise ConfigError(
            f"{config.resume} has no {folder.search.name}: it ended before it began. Launch it again."
        )
    state = SearchState.read(folder)
    _require_same_search(folder, config)
    given = [arg for arg in args if not arg.lstrip("+").startswith(("search", "resume", "run.dir"))]
    count = sum(each.job is not None for each in state.candidates)
    jobs = [config_for_resume(job_file(folder, index), given) for index in range(count)]
    # Without a folder of its own, a search that is known only by its MLflow id gets a new one.
    is_here = Path(config.resume).is_dir() or not folder.path.is_relative_to(cache_folder())
    run = replace(config.run, dir=config.run.dir or (str(folder.path) if is_here else _new_folder("search")))
    return Study(replace(config, run=run), state, jobs)


def _require_same_search(folder: RunFolder, config: Config) -> None:
    # The file of a class may move.
    before, after = (
        {key: value.rpartition(":")[2] if is_code_key(key) else value for key, value in flatten(each).items()}
        for each in (load_saved_config(folder.config, needs=()), config)
    )
    for key in dict.fromkeys([*before, *after]):
        is_fixed = not key.startswith(_MAY_CHANGE) or (key, config.search.name) == ("search.trials", "pbt")
        if is_fixed and before.get(key) != after.get(key):
            raise ConfigError(
                f"Cannot resume with {key}={after.get(key)}: the trials so far had {key}={before.get(key)}, "
                "and later ones could not be compared with them. Leave it as it was, or start a new search."
            )
