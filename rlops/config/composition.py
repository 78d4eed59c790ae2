"""Hydra's part: composes conf/ and users' folders for a choice in each group, and expands sweeps."""

import copy
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlops.config.overrides import (
    SWEEP_FLAGS,
    SWEEP_FUNCTION,
    CommandLine,
    Override,
    parse_command_line,
)
from rlops.config.schema import Config
from rlops.config.secrets import redact_text
from rlops.config.tree import Tree, setting
from rlops.config.validation import child_hint, fields
from rlops.config.values import parse_value, split_commas
from rlops.config.yaml_files import CONF_DIR, parse_yaml, read_text, scalar
from rlops.errors import ConfigError, did_you_mean

GROUPS = ("env", "parallel", "gpu", "algo", "policy", "tasks", "cluster")
EXPERIMENT = "experiment"
OWN_ALGO = "_own"
_NAME_KEYS = {f"{group}.name" for group in GROUPS}


class _UserFolder(FileConfigSource):
    """Reads files as people save them. Hydra's own reader drops `# @package` after a BOM."""

    @staticmethod
    def scheme() -> str:
        return "rlops"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_text(path)
        try:
            header = self._get_header_dict(text)
            config = OmegaConf.create(_settings(text, path))
        except (ValueError, OmegaConfBaseException) as error:
            raise ConfigError(f"{path}: {_first_lines(error)}") from None
        if config_path.startswith(f"{EXPERIMENT}/"):
            header["package"] = header["package"] or "_global_"
        return ConfigResult(provider=self.provider, path=self.full_path(), config=config, header=header)


def _settings(text: str, path: Path) -> Tree:
    data = parse_yaml(text, path)
    if not data:
        raise ConfigError(f"{path} is empty. Put settings in it, or leave it out.")
    # A heading whose keys are all commented out would otherwise erase its whole section.
    return {
        name: value
        for name, value in data.items()
        if value is not None or not fields(child_hint(Config, name))
    }


def group_options(group: str, config_dirs: Sequence[Path] = ()) -> list[str]:
    names = set()
    for folder in (CONF_DIR, *config_dirs):
        files = (folder / group).rglob("[!_.]*.yaml")
        names |= {file.relative_to(folder / group).with_suffix("").as_posix() for file in files}
    return sorted(names)


def is_group(key: str, config_dirs: Sequence[Path]) -> bool:
    own = key.isidentifier() and any(any((folder / key).glob("*.yaml")) for folder in config_dirs)
    return own or key in (*GROUPS, EXPERIMENT)


def split_choices(line: CommandLine) -> tuple[dict[str, str], list[Override]]:
    """The option chosen in each group, and the overrides that set single keys."""
    choices: dict[str, str] = {}
    settings: list[Override] = []
    for override in line.overrides:
        # The name alone would leave the old choice's keys in place.
        group = override.path[0] if override.key in _NAME_KEYS else override.key
        if override.key == "algo" and ":" in override.text and "{" not in override.text:
            choices["algo"] = OWN_ALGO
            settings.insert(0, replace(override, key="algo.target"))
        elif is_group(group, line.config_dirs):
            choices[group] = _option(replace(override, key=group), line.config_dirs)
        else:
            settings.append(override)
    return {group: option for group, option in choices.items() if option}, settings


def _option(override: Override, config_dirs: Sequence[Path]) -> str:
    group, known = override.key, group_options(override.key, config_dirs)
    name = (parse_value(group, override.text, str) or "").strip().removesuffix(".yaml")
    if name in known:
        return name
    if scalar(name) in (None, False) and (group not in GROUPS or "none" in known):
        return "none" if group in GROUPS else ""
    advice = did_you_mean(name, known) if known else "Add your own with --config-dir."
    if any((folder / group / f"{name}.yml").exists() for folder in config_dirs):
        advice = f"Rename {name}.yml to {name}.yaml."
    elif group == "env":
        advice += " A Gymnasium id goes in env.id, and your own class in env.target."
    raise ConfigError(f"{redact_text(str(override))} is not a choice. {advice}")


def compose(choices: dict[str, str], config_dirs: Sequence[Path] = ()) -> Tree:
    """The config as plain data, with its `${...}` left as they are."""
    overrides = [
        f"{'' if group in (*GROUPS, EXPERIMENT) else '+'}{group}={_quoted(option)}"
        for group, option in choices.items()
    ]
    if not config_dirs:
        return copy.deepcopy(_compose_builtin(tuple(sorted(overrides))))
    _require_own_names(config_dirs)
    Plugins.instance().register(_UserFolder)
    folders = ",".join(_quoted(f"{_UserFolder.scheme()}://{folder}") for folder in config_dirs)
    return _compose([*overrides, f"hydra.searchpath=[{folders}]"])


@functools.cache
def _compose_builtin(overrides: tuple[str, ...]) -> Tree:
    return _compose(list(overrides))


def _compose(overrides: list[str]) -> Tree:
    try:
        with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            tree: Any = OmegaConf.to_container(hydra.compose("config", overrides))
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise ConfigError(
            f"The config files do not fit together. {_first_lines(error.__cause__ or error)}"
        ) from None
    except RecursionError:
        raise ConfigError(
            "A config file's defaults list leads back to that file. Remove the entry."
        ) from None
    for group in GROUPS:
        if isinstance(choice := tree.get(group), str):
            raise ConfigError(
                f"A config file has `{group}: {choice}`. "
                f"A choice goes in the file's defaults list, as `- override /{group}: {choice}`."
            )
    return tree


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _first_lines(error: BaseException) -> str:
    return redact_text(" ".join(str(error).split("Config search path:")[0].split()))


def _require_own_names(config_dirs: Sequence[Path]) -> None:
    """Hydra would take the built-in file of the same name, and say nothing."""
    for builtin in CONF_DIR.rglob("*.yaml"):
        for folder in config_dirs:
            own = folder / builtin.relative_to(CONF_DIR)
            if own.is_file() and own.read_bytes() != builtin.read_bytes():
                raise ConfigError(
                    f"{own} has the name of a built-in file, so it would not be read. Rename it, "
                    f"or move its settings to {folder / EXPERIMENT / 'NAME.yaml'} and pass experiment=NAME."
                )


MAX_JOBS = 1000


def expand_sweep(args: list[str]) -> list[list[str]] | None:
    """None without -m. The last swept key changes fastest."""
    if not any(arg in SWEEP_FLAGS for arg in args):
        return None
    line = parse_command_line(args)
    # As in a single run, the last value of a key wins; the others would only repeat jobs.
    last = {override.key: override for override in line.overrides}
    axes = [
        [str(replace(override, text=text)) for text in _swept_values(override, line)]
        for override in line.overrides
        if last[override.key] is override or "+" in override.prefix
    ]
    if math.prod(map(len, axes)) > MAX_JOBS:
        raise ConfigError(f"The sweep has more than {MAX_JOBS} jobs, which is the limit. Sweep fewer values.")
    return [[*line.dir_flags, *job] for job in itertools.product(*axes)]


def _as_typed(value: Any) -> str:
    if isinstance(value, str):
        plain = re.fullmatch(r"[\w./-]+", value) and scalar(value) is value
        return value if plain else QuotedString(value, Quote.single).with_quotes()
    return json.dumps(value, ensure_ascii=False)


def _swept_values(override: Override, line: CommandLine) -> list[str]:
    values = split_commas(override.key, override.text)
    if len(values) > 1:
        values = [value.strip() for value in values]
    elif SWEEP_FUNCTION.fullmatch(override.text):
        values = list(itertools.islice(_function_values(override, line), MAX_JOBS + 1))
    else:
        return values
    if not values or "" in values:
        raise ConfigError(
            f"{setting(override.key, override.text)} has an empty value. Write a sweep as a,b,c."
        )
    return values


def _function_values(override: Override, line: CommandLine) -> Iterator[str]:
    shown = setting(override.key, override.text)
    try:
        sweep = OverridesParser.create().parse_override(f"key={override.text}")
        if isinstance(pattern := sweep.value(), Glob):
            if not is_group(override.key, line.config_dirs):
                raise ConfigError(
                    f"{shown}: glob() chooses among a group's options. List the values as a,b,c."
                )
            yield from pattern.filter(group_options(override.key, line.config_dirs))
        else:
            yield from map(_as_typed, sweep.sweep_iterator())
    except HydraException:
        raise ConfigError(
            f"{shown} is not a list of values. Use a,b,c, choice(a,b), range(start,stop,step) or glob(*)."
        ) from None
