"""The Python API: train or search from a script or a notebook, and open a run."""

import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlops.backends.local import backend_for_caller
from rlops.cli.caller_settings import borrowed_process
from rlops.cli.host import ScriptHost
from rlops.cli.launch import config_for
from rlops.config.composition import group_options
from rlops.config.loading import resume_source
from rlops.config.overrides import overrides_from_dict, parse_command_line
from rlops.config.schema import Config
from rlops.config.targets import ObjectTarget, given_objects, is_code_key
from rlops.config.tree import KeyPath, dotted
from rlops.errors import EXIT_REFUSED, ConfigError, Failure
from rlops.evaluation import evaluate_run, export_run
from rlops.evaluation.inputs import POLICY_SECTIONS, given, open_saved_run
from rlops.runs.folder import RunFolder, read_result
from rlops.runs.points import read_points
from rlops.search.reports.search import SUMMARY_FILE, best_arguments
from rlops.search.study import start_arguments, study_for
from rlops.tracking import fetch
from rlops.training.callback import Callback
from rlops.training.job import Job, as_callback
from rlops.training.workspace import new_run_path

if TYPE_CHECKING:
    import pandas

    from rlops.evaluation.loaded_policy import LoadedPolicy

Overrides = str | Mapping[str, Any] | Sequence[str]

# Runs in one process take turns: they would share its random generators, its threads and its Ray.
_training = threading.RLock()


class TrainingError(Failure):
    """Training began and failed. `run` has what was saved; it is None if a cluster's job left nothing."""

    def __init__(self, message: str, run: "Run | None" = None) -> None:
        super().__init__(message)
        self.run = run


class Run:
    """A run's folder, with the classes and overrides that it was opened or trained with."""

    def __init__(self, folder: RunFolder, settings: "_Settings") -> None:
        self._folder = folder
        self._settings = settings

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r})"

    def __fspath__(self) -> str:
        return str(self.dir)

    @property
    def dir(self) -> Path:
        return self._folder.path

    @property
    def result(self) -> dict[str, Any]:
        """result.json."""
        if not self._folder.result.is_file():
            raise ConfigError(f"{self.dir} has no result.json: the run is still going, or was killed.")
        return read_result(self._folder)

    @property
    def metrics(self) -> "pandas.DataFrame":
        """A row for each point, with `env_steps` and a column for each curve."""
        import pandas

        rows = [{"env_steps": step, **curves} for step, curves in read_points(self._folder.metrics).items()]
        return pandas.DataFrame(rows or {"env_steps": []})

    def policy(
        self, checkpoint: str | int = "last", *, stochastic: bool = False, seed: int | None = None
    ) -> "LoadedPolicy":
        """As `load_policy`."""
        with self._settings.applied() as args:
            return load_policy(self.dir, checkpoint, stochastic=stochastic, seed=seed, overrides=args)

    def evaluate(
        self,
        *overrides: Overrides,
        env: Any = None,
        hook: Callable[..., Any] | str | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Takes the options of `python -m rlops.evaluate`, and returns its summary."""
        named = options | {"run": self.dir} | ({"hook": hook} if isinstance(hook, str) else {})
        with self._settings.extended([*overrides, named], env).applied() as args:
            return evaluate_run(args, hook=None if isinstance(hook, str) else hook)

    def export(self, out: str | os.PathLike[str] | None = None, **options: Any) -> Path:
        """Takes the options of `python -m rlops.export`, and returns the folder."""
        named = options | {"run": self.dir} | ({"out": Path(out)} if out else {})
        with self._settings.extended([named]).applied() as args:
            return export_run(args)


class Search:
    """The folder of a search that has ended."""

    def __init__(self, folder: Path, settings: "_Settings") -> None:
        self.dir = folder
        self._settings = settings

    def __repr__(self) -> str:
        return f"Search({str(self.dir)!r})"

    def __fspath__(self) -> str:
        return str(self.dir)

    @property
    def summary(self) -> dict[str, Any]:
        """summary.json."""
        return json.loads((self.dir / SUMMARY_FILE).read_bytes())

    @property
    def best(self) -> Run:
        """A finished run of the best config."""
        return Run(RunFolder(self.dir / str(self.summary["best"]["trial"])), self._settings)

    @property
    def overrides(self) -> list[str]:
        """With these, `train` trains the best config."""
        return best_arguments(self.dir)


def train(*overrides: Overrides, env: Any = None, callbacks: Sequence[Callback | type[Callback]] = ()) -> Run:
    """Trains as `python -m rlops.launch` does, with the same overrides as strings or in a nested dict.

    `env` is a class or a factory. Ctrl-C and SIGTERM take effect once the run is saved.
    """
    listed = callbacks if isinstance(callbacks, Sequence) else [callbacks]
    instances = [as_callback(each, f"callbacks has {each!r}") for each in listed]
    settings = _Settings().extended(overrides, env)
    # The saved config has the rest, and some of it would not suit evaluation.
    for_run = _Settings((), settings.objects)
    with _training, settings.applied() as args:
        config = config_for(args)
        _require_one_run(config, args, instances)
        if config.cluster.is_remote:
            return _train_on_cluster(config, for_run)
        host = ScriptHost()
        job = Job(config, backend_for_caller(config), host, instances)
        with host.deferring_signals(job.save_now):
            result = job.run()
    run = Run(job.folder, for_run)
    if isinstance(job.error, KeyboardInterrupt):
        saved = f"It is saved in {run.dir}." if result.checkpoint else "It had learned nothing yet."
        job.error.add_note(f"rlops: the run has stopped. {saved}")
        raise job.error
    if result.status == "failed":
        # The reason has the traceback, with the config's secrets masked.
        raise TrainingError(result.reason, run)
    return run


def tune(*overrides: Overrides, env: Any = None) -> Search:
    """Searches as `python -m rlops.launch -m` does, with search=tpe unless the overrides choose another.

    A range is a string, as on the command line. Ctrl-C saves the trials, and is then raised again.
    """
    from rlops.envs.seeding import preserve_random_state
    from rlops.search.checks import check_study
    from rlops.search.launching import run_study

    settings = _Settings().extended(overrides, env)
    with _training, settings.applied() as args:
        has_choice = resume_source(args) or start_arguments(["-m", *args])
        study = study_for(["-m", *([] if has_choice else ["search=tpe"]), *args], config_for)
        if study.is_sweep:
            raise ConfigError(
                "rlops.tune needs search=grid, random, tpe or pbt. Use python -m rlops.launch -m."
            )
        check_study(study)
        _require_result(study.config, "rlops.tune")
        # Tune's scheduler draws from NumPy's generator.
        with preserve_random_state():
            code = run_study(study)
    search = Search(Path(str(study.config.run.dir)), _Settings((), settings.objects))
    if code or not (search.dir / SUMMARY_FILE).is_file():
        raise TrainingError(f"The search has named no best config. The logs in {search.dir} say why.")
    return search


def open_run(run: str | os.PathLike[str], *overrides: Overrides, env: Any = None) -> Run:
    """`run` is a run folder or an MLflow run id. The rest says where things are now, as in `train`."""
    settings = _Settings().extended(overrides, env)
    with settings.applied() as args:
        folder = fetch.open_run(os.fspath(run), given(args, "tracking.uri"))
    return Run(RunFolder(folder.path.absolute()), settings)


def load_policy(
    run: str | os.PathLike[str],
    checkpoint: str | int = "last",
    *,
    stochastic: bool = False,
    seed: int | None = None,
    overrides: Sequence[str] = (),
) -> "LoadedPolicy":
    """`run` is a run folder or an MLflow run id, and `checkpoint` is last, best or an env step.

    `seed` seeds stochastic actions. `overrides` can say where things are now: tracking.uri, policy.target.
    """
    with borrowed_process():
        from rlops.evaluation.loaded_policy import LoadedPolicy
        from rlops.models.policy_set import read_policy_set

        saved = open_saved_run(os.fspath(run), checkpoint, overrides, POLICY_SECTIONS)
        return LoadedPolicy(
            read_policy_set(saved.checkpoint.path, saved.config), stochastic, seed, saved.config
        )


def _require_one_run(config: Config, args: list[str], callbacks: Sequence[Callback]) -> None:
    if parse_command_line(args).sweep or config.search.is_on:
        raise ConfigError(
            "-m and search= make many runs, and rlops.train returns one. Call it in a loop, use rlops.tune "
            "for a search, or use python -m rlops.launch."
        )
    _require_result(config, "rlops.train")
    if not config.cluster.is_remote and config.cluster.nodes:
        raise ConfigError("cluster.nodes describes a cluster, and cluster=local runs here. Drop it.")
    if config.cluster.is_remote and callbacks:
        raise ConfigError(
            f"cluster={config.cluster.name} cannot be sent callback objects. Put the classes in a file, and "
            "set callbacks=[path/file.py:Name]."
        )


def _require_result(config: Config, caller: str) -> None:
    if config.dry_run or getattr(config.cluster, "detach", False):
        key = "dry_run" if config.dry_run else "cluster.detach"
        raise ConfigError(
            f"{key}=true leaves no finished run for {caller} to return. Use python -m rlops.launch for that."
        )


def _train_on_cluster(config: Config, settings: "_Settings") -> Run:
    from rlops.backends.submit import submit

    folder = RunFolder(Path(config.run.dir or new_run_path(config)))
    code, result = submit(replace(config, run=replace(config.run, dir=str(folder.path))))
    run = Run(folder, settings) if result else None
    if run and not code:
        return run
    reason = result["reason"] if result else "The job left no result. python -m rlops.cluster shows its log."
    raise ConfigError(reason) if code == EXIT_REFUSED else TrainingError(reason, run)


class _Settings:
    """A call's overrides as a command line, and the Python objects that some of their keys stand for."""

    def __init__(self, args: Sequence[str] = (), objects: Mapping[str, ObjectTarget] | None = None) -> None:
        self.args = list(args)
        self.objects = dict(objects or {})

    def extended(self, overrides: Sequence[Overrides], env: Any = None) -> "_Settings":
        result = _Settings(self.args, self.objects)
        for each in [*overrides, *([] if env is None else [{_env_key(env): env}])]:
            if isinstance(each, Mapping):
                result.args += overrides_from_dict(result._with_targets(each, ()))
            elif all(isinstance(arg, str) for arg in (each if isinstance(each, Sequence) else [each])):
                result.args += [each] if isinstance(each, str) else each
            else:
                raise ConfigError(f"{each!r} is not an override. Write 'algo.lr=1e-3', a dict, or env=MyEnv.")
        return result

    @contextmanager
    def applied(self) -> Iterator[list[str]]:
        with borrowed_process(), given_objects(self.objects):
            yield self.args

    def _with_targets(self, value: Any, path: KeyPath) -> Any:
        """`value` with each class or function replaced by its target."""
        if isinstance(value, Mapping):
            return {name: self._with_targets(item, (*path, name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._with_targets(item, (*path, index)) for index, item in enumerate(value)]
        key = dotted(path).lstrip("+")
        if not callable(value) or not (is_code_key(key) or key in ("env", "algo")):
            return value
        target = ObjectTarget.of(value)
        self.objects[f"{key}.target" if key in ("env", "algo") else key] = target
        return {"target": str(target)} if key == "env" else str(target)


def _env_key(env: Any) -> str:
    if isinstance(env, str):
        return "env" if env in group_options("env") else "env.target" if ".py:" in env else "env.id"
    if not callable(env) or (hasattr(env, "step") and not isinstance(env, type)):
        raise ConfigError(
            f"env is one {type(env).__name__}, and each slot needs an env of its own. Give its class, or a "
            "function that makes one."
        )
    return "env.target"
