"""Composes conf/ and the user's config files with Hydra, for one choice in each group."""

import copy
import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlops.config.hydra_keys import is_hydra_key, rlops_key
from rlops.config.instantiation import TARGET
from rlops.config.overrides import CommandLine, Override
from rlops.config.schema import Config
from rlops.config.secrets import redact_text
from rlops.config.tree import Tree, as_text, dotted, leaves, lookup, merged
from rlops.config.validation import child_hint, fields
from rlops.config.values import HYDRA_LOCK, quoted
from rlops.config.yaml_files import CONF_DIR, group_defaults, parse_yaml, read_text, read_yaml, scalar
from rlops.errors import ConfigError, did_you_mean

GROUPS = ("env", "parallel", "gpu", "algo", "policy", "tasks", "self_play", "search", "cluster")
EXPERIMENT = "experiment"
OWN_ALGO = "_own"
_NAME_KEYS = {f"{group}.name" for group in GROUPS}
# Put before the name of a user's file where Hydra would find the built-in config.yaml first.
_OWN = "user:"
_STORED_PRIMARY = "rlops:config"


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
    """The option chosen in each group (empty for `group=null`), and the overrides that set single keys."""
    choices: dict[str, str] = {}
    settings: list[Override] = []
    for override in line.overrides:
        # The name alone would leave the old choice's keys in place.
        group = override.path[0] if override.key in _NAME_KEYS else override.key
        if override.key == "algo" and ":" in override.text and not override.text.startswith("{"):
            choices["algo"] = OWN_ALGO
            settings.insert(0, replace(override, key="algo.target"))
        elif is_group(group, line.config_dirs):
            choices[group] = _option(replace(override, key=group), line.config_dirs)
        else:
            settings.append(override)
    return choices, settings


def _option(override: Override, config_dirs: Sequence[Path]) -> str:
    group, known = override.key, group_options(override.key, config_dirs)
    name = str(override.read(str) or "").strip().removesuffix(".yaml")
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


def compose(choices: dict[str, str], line: CommandLine | None = None) -> Tree:
    """The config as plain data, with its `${...}` left as they are. `line` adds the user's files.

    `hydra.runtime.choices` in it names the option that each group ended up with.
    """
    if line is None or not line.config_dirs:
        return copy.deepcopy(_compose_builtin(tuple(sorted(choices.items()))))
    return _compose(choices, line)


def defaults_list(choices: dict[str, str], line: CommandLine) -> list[ResultDefault]:
    """The files that make up the config, in the order in which they are merged."""
    with _composing(choices, line) as (name, overrides):
        loader = GlobalHydra.instance().config_loader()
        entries = loader.compute_defaults_list(name, overrides, RunMode.RUN).defaults
    return [entry for entry in entries if not is_hydra_key(entry.config_path)]


@functools.cache
def _compose_builtin(choices: tuple[tuple[str, str], ...]) -> Tree:
    return _compose(dict(choices), None)


def _compose(choices: dict[str, str], line: CommandLine | None) -> Tree:
    with _composing(choices, line) as (name, overrides):
        tree: Any = OmegaConf.to_container(hydra.compose(name, overrides, return_hydra_config=True))
    chosen = {
        group.partition("@")[0]: option
        for group, option in tree.pop("hydra")["runtime"]["choices"].items()
        if not is_hydra_key(group)
    }
    for group in GROUPS:
        if isinstance(choice := tree.get(group), str):
            raise ConfigError(
                f"A config file has `{group}: {choice}`. "
                f"A choice goes in the file's defaults list, as `- override /{group}: {choice}`."
            )
    # A file that has a _target_ needs no defaults list.
    for group, default in (("env", "single"), ("policy", "mlp")):
        if lookup(tree, f"{group}.{TARGET}"):
            name = tree[group].get("name")
            base = group_defaults(group, name if name in group_options(group) else default)
            tree[group] = merged(base, tree[group])
    return tree | {"hydra": {"runtime": {"choices": chosen}}}


@contextmanager
def _composing(choices: dict[str, str], line: CommandLine | None) -> Iterator[tuple[str, list[str]]]:
    """Sets Hydra up, and yields the primary config's name and the overrides to compose it with."""
    try:
        with _private_hydra():
            listed = {
                *GROUPS,
                EXPERIMENT,
                *(_store_primary(line, choices) if line and line.config_name else ()),
            }
            overrides = [
                f"{'' if group in listed else '+'}{group}={quoted(option)}"
                for group, option in choices.items()
                if option
            ]
            if line and line.config_dirs:
                _require_own_names(line)
                Plugins.instance().register(_UserFolder)
                folders = ",".join(quoted(f"{_UserFolder.scheme()}://{each}") for each in line.config_dirs)
                overrides.append(f"hydra.searchpath=[{folders}]")
            yield _STORED_PRIMARY if line and line.config_name else "config", overrides
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise ConfigError(
            f"The config files do not fit together. {_first_lines(error.__cause__ or error)}"
        ) from None
    except RecursionError:
        raise ConfigError(
            "A config file's defaults list leads back to that file. Remove the entry."
        ) from None


@contextmanager
def _private_hydra() -> Iterator[None]:
    """Hydra on conf/, with whatever the calling program has set up in it put aside and then restored."""
    with HYDRA_LOCK:
        instance, version, store = GlobalHydra.instance(), VersionBase.instance(), ConfigStore.instance()
        job_name, stored = JobRuntime().get("name"), store.repo
        GlobalHydra.set_instance(copy.copy(instance))
        VersionBase.set_instance(copy.copy(version))
        GlobalHydra.instance().clear()
        # Hydra would check our files against any schema that the caller has stored under the same name.
        store.repo = {"hydra": stored["hydra"]}
        try:
            with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
                yield
        finally:
            GlobalHydra.set_instance(instance)
            VersionBase.set_instance(version)
            JobRuntime().set("name", job_name)
            store.repo = stored


def _store_primary(line: CommandLine, choices: dict[str, str]) -> list[str]:
    """Stores the built-in config.yaml with --config-name's file merged in just before the experiment.

    Returns the groups in that file's defaults list.
    """
    paths = (folder / f"{line.config_name}.yaml" for folder in line.config_dirs)
    path = next(filter(Path.is_file, paths))
    own = _as_primary(_settings(read_text(path), path), path)
    entries = [entry for entry in own["defaults"] if choices.get(_group_of(entry)) != ""]
    experiment = next((entry for entry in entries if _group_of(entry) == EXPERIMENT), {EXPERIMENT: None})
    builtin = read_yaml(CONF_DIR / "config.yaml")
    groups = [entry for entry in builtin["defaults"] if _group_of(entry) != EXPERIMENT]
    name, store = f"config-name:{path.stem}", ConfigStore.instance()
    store.store(name, own | {"defaults": [entry for entry in entries if entry != experiment]})
    store.store(_STORED_PRIMARY, builtin | {"defaults": [*groups, name, experiment]})
    return list(map(_group_of, entries))


def _as_primary(data: Tree, path: Path) -> Tree:
    """A file that was written to stand alone, changed so that it merges on top of the built-in config."""
    entries: list[Any] = []
    choices: Tree = {"algo": OWN_ALGO} if lookup(data, "algo.target") else {}
    for group in GROUPS:
        if lookup(data, f"{group}.name") in group_options(group):
            choices[group] = data[group].pop("name")
    for entry in _entries(data):
        if (group := _group_of(entry)) in (*GROUPS, EXPERIMENT):
            (choices[group],) = entry.values()
        elif entry not in ("config", "/config"):
            entries.append(entry)
        elif path.stem != "config" and path.with_stem("config").is_file():
            entries.append(f"{_OWN}config")
    experiment = [{EXPERIMENT: name}] if (name := choices.pop(EXPERIMENT, None)) else []
    own = [] if "_self_" in entries else ["_self_"]
    overrides = [{f"override /{group}": option} for group, option in choices.items()]
    return data | {"defaults": [*experiment, *entries, *own, *overrides]}


class _UserFolder(ConfigSource):
    """A --config-dir folder, read by our YAML loader. Hydra's own drops `# @package` after a BOM."""

    @staticmethod
    def scheme() -> str:
        return "rlops"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return os.path.isdir(Path(self.path, config_path))

    def is_config(self, config_path: str) -> bool:
        return os.path.isfile(self._file(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        text = read_text(path)
        data = _settings(text, path)
        try:
            header = self._get_header_dict(text)
            config = OmegaConf.create(data if "/" in config_path else _as_primary(data, path))
        except (ValueError, OmegaConfBaseException) as error:
            raise ConfigError(f"{path}: {_first_lines(error)}") from None
        if config_path.startswith(f"{EXPERIMENT}/"):
            header["package"] = header["package"] or "_global_"
        return ConfigResult(provider=self.provider, path=self.full_path(), config=config, header=header)

    def _file(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path.removeprefix(_OWN)))

    def list(self, config_path: str, results_filter: Any) -> list[str]:
        return group_options(config_path, [Path(self.path)])


def _settings(text: str, path: Path) -> Tree:
    """A user's file as data, with Hydra's own settings turned into ours."""
    data = parse_yaml(text, path)
    if not data:
        raise ConfigError(f"{path} is empty. Put settings in it, or leave it out.")
    try:
        for key, value in leaves(data.pop("hydra", None) or {}, ("hydra",)):
            if own := rlops_key(dotted(key), as_text(value)):
                section, name = own.split(".")
                data = merged(data, {section: {name: value}})
        if _entries(data):
            data["defaults"] = [entry for entry in _entries(data) if not _is_hydras_default(entry)]
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    # A heading whose keys are all commented out would otherwise erase its whole section.
    return {
        name: value
        for name, value in data.items()
        if value is not None or not fields(child_hint(Config, name))
    }


def _entries(data: Tree) -> list[Any]:
    if not isinstance(entries := data.get("defaults") or [], list):
        raise ConfigError("defaults must be a list, such as [single, _self_].")
    return entries


def _group_of(entry: Any) -> str:
    """The group of a defaults list's `[override] group: option`. Empty for any other entry."""
    key = next(iter(entry)) if isinstance(entry, dict) and len(entry) == 1 else ""
    return str(key).removeprefix("override ").lstrip("/")


def _is_hydras_default(entry: Any) -> bool:
    """Whether it chooses, in one of Hydra's own groups, what rlops does anyway. Anything else is refused."""
    return is_hydra_key(group := _group_of(entry)) and not rlops_key(group, as_text(*entry.values()))


def _first_lines(error: BaseException) -> str:
    return redact_text(" ".join(str(error).split("Config search path:")[0].split()))


def _require_own_names(line: CommandLine) -> None:
    """Hydra would take the built-in file of the same name, and say nothing."""
    for builtin in CONF_DIR.rglob("*.yaml"):
        is_primary = builtin.parent == CONF_DIR
        for folder in () if is_primary and line.config_name else line.config_dirs:
            own = folder / builtin.relative_to(CONF_DIR)
            if own.is_file() and own.read_bytes() != builtin.read_bytes():
                move = f"move its settings to {folder / EXPERIMENT / 'NAME.yaml'} and pass experiment=NAME"
                raise ConfigError(
                    f"{own} has the name of a built-in file, so it would not be read. "
                    f"Rename it, or {'pass --config-name config' if is_primary else move}."
                )
