"""What a real cluster cannot be made to answer, from a small server that plays its dashboard."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from types import SimpleNamespace

import pytest

from rlops.backends import remote
from rlops.backends.dev_cluster.state import DevCluster, state_folder
from rlops.backends.request import JobOutcome
from rlops.backends.submit import submit
from rlops.cli.cluster import run_remote
from rlops.config.loading import load_config
from rlops.errors import ConfigError, Failure
from tests.tracking.server import free_port


def nodes(labels, **resources):
    node = {"is_head_node": True, "labels": labels, "resources_total": resources}
    return {"data": {"result": {"result": [node]}}}


@pytest.fixture
def dashboard(user, monkeypatch):
    """GET answers come from `pages`; everything else is taken, and kept in `sent`."""
    pages = {
        "authentication_mode": {"authentication_mode": "token"},
        "version": {},
        "v0/cluster_metadata": {"data": {"rayVersion": metadata.version("ray"), "pythonVersion": "3.12.1"}},
        "v0/nodes": nodes({}, CPU=4),
        "jobs/": [],
        "jobs/job": {"submission_id": "job", "status": "SUCCEEDED"},
        "jobs/job/logs": {"logs": ""},
    }
    sent, tokens = {}, set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.add(self.headers.get("Authorization"))
            page = pages.get(self.path.partition("?")[0].removeprefix("/api/"))
            self.send_response(404 if page is None else page if isinstance(page, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps(page).encode())

        def do_POST(self):
            sent[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

        do_PUT = do_POST

        def log_message(self, *_):
            pass

    monkeypatch.setattr(remote, "POLL_S", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("RAY_ADDRESS", f"http://127.0.0.1:{server.server_port}")
        yield SimpleNamespace(pages=pages, sent=sent, tokens=tokens)
        server.shutdown()


def config_of(*settings):
    return load_config(["cluster=ray", "cluster.job_name=job", *settings])


def launch(*settings):
    return run_remote(config_of(*settings))


@pytest.mark.parametrize(("key", "version"), [("rayVersion", "2.40.0"), ("pythonVersion", "3.10.9")])
def test_another_version_is_refused_before_the_upload(dashboard, key, version):
    dashboard.pages["v0/cluster_metadata"]["data"][key] = version
    with pytest.raises(ConfigError, match=version):
        launch()
    assert not dashboard.sent


def test_no_cluster_is_refused(user):
    with pytest.raises(ConfigError, match="make cluster-up"):
        launch()
    with pytest.raises(ConfigError, match=r"No Ray cluster answers at http://127.0.0.1"):
        launch(f"cluster.address=127.0.0.1:{free_port()}")
    with pytest.raises(ConfigError, match="give the dashboard"):
        launch("cluster.address=ray://127.0.0.1:10001")
    with pytest.raises(ConfigError, match="read only by cluster=ray"):
        load_config(["cluster.address=127.0.0.1:8265"])


def test_a_token_goes_only_where_it_belongs(dashboard, monkeypatch):
    state_folder().mkdir(parents=True)
    DevCluster("local", "marker", "another cluster's", 1, 2).save()
    assert launch() == 0
    monkeypatch.setenv("RAY_AUTH_TOKEN", "mine")
    dashboard.pages["authentication_mode"] = {"authentication_mode": "disabled"}
    assert launch() == 0
    assert dashboard.tokens == {None}


def test_an_autoscaler_is_asked_for_the_drivers_gpu(dashboard):
    with pytest.raises(ConfigError, match="GPU"):
        launch("gpu=learner")
    dashboard.pages["v0/nodes"] = nodes({"ray.io/node-group": "headgroup"}, CPU=2)
    assert launch("gpu=learner") == 0
    submitted = json.loads(dashboard.sent["/api/jobs/"])
    assert (submitted["entrypoint_num_cpus"], submitted["entrypoint_num_gpus"]) == (1, 1)


def test_a_lost_driver_is_a_failure_even_without_its_log(dashboard, capsys):
    dashboard.pages["jobs/job"] |= {"status": "FAILED", "message": "Its node died.", "driver_exit_code": 137}
    dashboard.pages["jobs/job/logs"] = 500
    assert launch() == 1
    assert "Its node died. A killed driver has most often run out of memory." in capsys.readouterr().err


def test_a_cluster_that_stays_away_is_never_a_success(dashboard):
    dashboard.pages["jobs/job"] = 503
    with pytest.raises(Failure, match=r"(?s)may still be running.*rlops cluster follow job cluster.address="):
        launch("cluster.wait_s=0.1")


def test_a_used_folder_is_refused_before_the_job(dashboard):
    with pytest.raises(ConfigError, match="is not empty"):
        launch("run.dir=envs")
    assert not dashboard.sent


def test_the_library_returns_the_result_from_any_thread(dashboard):
    result = {"status": "finished", "return_mean": 10}
    dashboard.pages["jobs/job/logs"] = {"logs": JobOutcome(0, result).line() + "\n"}
    with ThreadPoolExecutor() as pool:
        assert pool.submit(submit, config_of()).result() == (0, result)
    assert submit(config_of("cluster.detach=true")) == submit(config_of("dry_run=true")) == (0, None)


def test_a_keyboard_interrupt_stops_the_job_and_is_raised_again_with_its_result(dashboard, monkeypatch):
    interrupt_while_running(dashboard, monkeypatch, signal.SIGINT, "STOPPED")
    with pytest.raises(KeyboardInterrupt) as stop:
        submit(config_of())
    assert "/api/jobs/job/stop" in dashboard.sent
    assert stop.value.result == {"status": "stopped"}


@pytest.mark.parametrize(
    ("number", "status", "code"),
    [(signal.SIGINT, "STOPPED", 130), (signal.SIGTERM, "STOPPED", 143), (signal.SIGTERM, "SUCCEEDED", 0)],
)
def test_a_signal_to_the_command_stops_the_job(dashboard, monkeypatch, number, status, code):
    interrupt_while_running(dashboard, monkeypatch, number, status)
    handler = signal.getsignal(number)
    assert launch() == code
    assert "/api/jobs/job/stop" in dashboard.sent
    assert signal.getsignal(number) == handler


def interrupt_while_running(dashboard, monkeypatch, number, final_status):
    """This process gets the signal between two polls, and the job has ended by the next one."""

    def sleep(_):
        dashboard.pages["jobs/job"]["status"] = final_status
        dashboard.pages["jobs/job/logs"] = {"logs": JobOutcome(143, {"status": "stopped"}).line() + "\n"}
        signal.raise_signal(number)

    dashboard.pages["jobs/job"]["status"] = "RUNNING"
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=sleep))
