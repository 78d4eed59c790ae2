import base64
import functools
import http.server
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from rlops.errors import ConfigError
from rlops.tracking import destination
from rlops.tracking.destination import (
    check_destination,
    is_local,
    resolve_uri,
    sqlite_path,
    without_credentials,
)
from tests.commands import ROOT, TINY, Command
from tests.tracking.server import free_port
from tests.tracking.stores import client_for, fresh_store


def test_the_setting_wins_over_the_environment_and_that_over_the_default(tmp_path, monkeypatch):
    assert resolve_uri(None) == f"sqlite:///{tmp_path}/runs/mlflow.db"
    assert is_local(resolve_uri(None))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://inherited:5000/")
    assert resolve_uri(None) == "http://inherited:5000"
    assert not is_local(resolve_uri(None))
    assert resolve_uri("sqlite:///a/b.db?timeout=9") == f"sqlite:///{tmp_path}/a/b.db?timeout=9"
    monkeypatch.setenv("HOME", str(tmp_path))
    assert resolve_uri("sqlite:///~/b.db") == f"sqlite:///{tmp_path}/b.db"


def test_a_masked_address_gets_its_credentials_from_the_environment(monkeypatch):
    assert resolve_uri("http://me:***@host") == "http://host"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:pw@host")
    assert resolve_uri("http://me:***@host") == "http://me:pw@host"
    assert resolve_uri("http://me:***@other") == "http://other"


def test_odd_characters_in_a_path_name_the_same_file_to_mlflow(tmp_path):
    uri = fresh_store(tmp_path / "é 100%20?")
    assert resolve_uri(uri) == uri
    assert sqlite_path(uri).parent.name == "é 100%20?"
    client_for(uri).delete_experiment(client_for(uri).create_experiment("old"))
    check_destination(uri, "new")
    with pytest.raises(ConfigError, match="1 to 500 characters"):
        check_destination(uri, "")
    with pytest.raises(ConfigError, match="experiment=old was deleted"):
        check_destination(uri, "old")


@pytest.mark.parametrize(
    ("uri", "stored"),
    [
        ("https://me:p@ss/w@host/mlflow", "https://host/mlflow"),
        ("postgresql://me:pw@host/db?sslmode=require&password=pw", "postgresql://me@host/db?sslmode=require"),
        ("sqlite:////home/me@work/a.db", "sqlite:////home/me@work/a.db"),
        ("databricks", "databricks"),
    ],
)
def test_a_stored_address_has_no_credentials(uri, stored):
    assert without_credentials(uri) == stored


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("./mlruns", "file store"),
        ("file:///tmp/mlruns", "file store"),
        ("localhost:5000", "http://HOST:5000"),
        ("htp://localhost", "no store of the kind htp"),
        ("sqlite://", "needs a file"),
        ("sqlite:///:memory:", "needs a file"),
        ("sqlite:///folder", "is a folder"),
        ("sqlite:///notes.txt", "not an MLflow store"),
        ("sqlite:///notes.txt/a.db", "not a folder that you can write to"),
        ("http://me:hunter2@127.0.0.1:{port}", "cannot be reached .*refused"),
        ("postgresql+psycopg2://me:hunter2@127.0.0.1:{port}/db", "cannot be reached"),
    ],
)
def test_an_address_that_cannot_work_is_refused(tmp_path, uri, message):
    (tmp_path / "folder").mkdir()
    (tmp_path / "notes.txt").write_text("not a database, " * 100)
    with pytest.raises(ConfigError, match=f"^tracking.uri=.*{message}") as refusal:
        check_destination(resolve_uri(uri.format(port=free_port())))
    assert "hunter2" not in str(refusal.value)


class Answer(http.server.BaseHTTPRequestHandler):
    def __init__(self, answer, *args):
        self.answer = answer
        super().__init__(*args)

    def do_GET(self):
        status, body = self.answer(self.headers)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def answering(answer):
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Answer, answer)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("answer", [(200, b"<html>"), (200, b"[1]"), (404, b'{"detail": "no"}'), (502, b"")])
def test_another_kind_of_server_is_refused(answer):
    with answering(lambda _: answer) as uri, pytest.raises(ConfigError, match="not a working MLflow server"):
        check_destination(uri)


def test_a_token_from_the_environment_is_offered(monkeypatch, tmp_path):
    def guarded(headers):
        return (200, b'{"experiment": {}}') if headers["Authorization"] == "Bearer abc" else (401, b"")

    monkeypatch.setenv("HOME", str(tmp_path))
    with answering(guarded) as uri:
        with pytest.raises(ConfigError, match="Set MLFLOW_TRACKING_TOKEN"):
            check_destination(uri)
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "abc")
        check_destination(uri)


def test_mlflows_credentials_file_is_offered_and_a_wrong_password_in_it_is_refused(monkeypatch, tmp_path):
    def guarded(headers):
        known = headers["Authorization"] == f"Basic {base64.b64encode(b'me:right').decode()}"
        return (200, b'{"experiment": {}}') if known else (401, b"")

    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".mlflow").mkdir()
    login = "[mlflow]\nmlflow_tracking_username = me\nmlflow_tracking_password = "
    with answering(guarded) as uri:
        (tmp_path / ".mlflow/credentials").write_text(login + "right")
        check_destination(uri)
        (tmp_path / ".mlflow/credentials").write_text(login + "wrong")
        with pytest.raises(ConfigError, match=r"refused access \(401\)"):
            check_destination(uri)


def test_a_silent_server_is_refused(monkeypatch):
    monkeypatch.setattr(destination, "CHECK_TIMEOUT_S", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(ConfigError, match="no answer"):
        check_destination(f"http://127.0.0.1:{silent.getsockname()[1]}")


def test_the_interfaces_and_the_check_import_no_mlflow_and_create_nothing(tmp_path):
    code = (
        "import sys\n"
        "from rlops.tracking import destination as d, fetch, provenance, server, tracker\n"
        "d.check_destination(d.resolve_uri(None))\n"
        "assert 'mlflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not (tmp_path / "runs").exists()


def test_an_import_leaves_the_environment_alone(monkeypatch):
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT")
    code = (
        "import os, mlflow\n"
        "before = dict(os.environ)\n"
        "from rlops.tracking import client, delivery, fetch, sender, server, tracker\n"
        "assert os.environ == before"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_arn_goes_to_its_plug_in_which_chooses_where_artifacts_go(tmp_path, monkeypatch):
    arn = "arn:aws:sagemaker:eu-west-1:123456789012:mlflow-tracking-server/team"
    with pytest.raises(ConfigError, match="pip install sagemaker-mlflow"):
        check_destination(arn)
    plugin, behind = tmp_path / "plugin", fresh_store(tmp_path / "behind")
    (plugin / "arn_store-1.dist-info").mkdir(parents=True)
    (plugin / "arn_store-1.dist-info/METADATA").write_text("Name: arn_store\nVersion: 1\n")
    (plugin / "arn_store-1.dist-info/entry_points.txt").write_text(
        "[mlflow.tracking_store]\narn = arn_store:make"
    )
    (plugin / "arn_store.py").write_text(
        "def make(store_uri, artifact_uri=None):\n"
        "    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore\n"
        f"    return SqlAlchemyStore({behind!r}, {str(tmp_path / 'own')!r})\n"
    )
    monkeypatch.syspath_prepend(plugin)
    launch = ("run.dir=run", f"tracking.uri={arn}", *TINY)
    output = Command("launch", tmp_path, *launch, environment={"PYTHONPATH": f"{plugin}:{ROOT}"})
    run_id = re.search(rf"MLflow: +the run (\w+) of {arn}", output.wait().stdout)[1]
    assert client_for(behind).get_run(run_id).info.status == "FINISHED"
    assert list((tmp_path / "own").glob(f"*/{run_id}/artifacts/result.json"))
