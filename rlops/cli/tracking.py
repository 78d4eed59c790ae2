"""Show tracked runs, or send MLflow what a run could not.

python -m rlops.tracking ui [port=5000] [uri=STORE]
python -m rlops.tracking send RUN_FOLDER [uri=STORE]
"""

import os
from pathlib import Path

from filelock import Timeout

from rlops.cli.process import run_command
from rlops.errors import ConfigError, did_you_mean
from rlops.runs.folder import RunFolder
from rlops.tracking.destination import (
    resolve_uri,
    with_known_credentials,
    without_credentials,
)
from rlops.tracking.fetch import connected, run_id_of, uri_of
from rlops.tracking.spool import Spool
from rlops.tracking.ui import show


def main(args: list[str]) -> int:
    if not args or {"-h", "--help"} & set(args):
        print(__doc__)
        return 0
    if args[0] == "ui":
        options = _options(args[1:], ["port", "uri"])
        show(resolve_uri(options.get("uri")), _port(options.get("port", "5000")))
    elif args[0] == "send":
        if len(args) < 2 or args[1].startswith("uri="):
            raise ConfigError("send needs a run folder: python -m rlops.tracking send RUN_FOLDER [uri=STORE]")
        send(RunFolder(Path(os.path.expanduser(args[1])).absolute()), _options(args[2:], ["uri"]).get("uri"))
    else:
        raise ConfigError(f"{args[0]} is not a tracking command. {did_you_mean(args[0], ['ui', 'send'])}")
    return 0


def send(folder: RunFolder, uri: str | None) -> None:
    own = uri_of(folder)
    if own is None:
        raise ConfigError(f"{folder.path} has nothing that was meant for MLflow. Name a run folder.")
    before = run_id_of(folder)
    if Spool(folder).is_delivered():
        print(f"Nothing is left to send: run {before} is whole in {own}.")
        return
    chosen = resolve_uri(uri or with_known_credentials(own))
    with connected(chosen) as store:
        from rlops.tracking.killed import send_rest

        try:
            send_rest(folder, store)
        except Timeout:
            raise ConfigError(f"{folder.path} is in use by a job, which sends its own points.") from None
    Spool(folder).save_uri(without_credentials(chosen))
    if before not in (None, run_id_of(folder)):
        print(f"That store has no run {before}, so a new run holds the files and the unsent points.")
    print(f"Run {run_id_of(folder)} is up to date in {without_credentials(chosen)}.")


def _options(args: list[str], known: list[str]) -> dict[str, str]:
    options = {}
    for arg in args:
        key, _, value = arg.partition("=")
        key = key.removeprefix("tracking.")
        if key not in known:
            raise ConfigError(f"{without_credentials(key)} is not an option here. {did_you_mean(key, known)}")
        if not value:
            raise ConfigError(f"{key} needs a value: write {key}=VALUE.")
        options[key] = value
    return options


def _port(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 5 and 1 <= int(text) <= 65535):
        raise ConfigError(f"port={text}: give a number from 1 to 65535.")
    return int(text)


if __name__ == "__main__":
    run_command(main)
