import signal
from functools import partial

import pytest

from rlops.processes.child import Child
from tests.processes.jobs import supervised_job
from tests.workers.support import is_gone, until


@pytest.mark.parametrize("ending", ["finishes", "is killed", "hangs"])
def test_what_a_job_started_ends_with_it_and_only_a_death_is_recorded(tmp_path, ending):
    (tmp_path / "scratch").mkdir()
    job = Child(partial(supervised_job, tmp_path, ending == "hangs"))
    try:
        simulator = job.connection.recv()
        if ending == "finishes":
            job.send("end")
        elif ending == "is killed":
            job.kill()
        assert job.wait(120) == (0 if ending == "finishes" else -signal.SIGKILL)
    finally:
        job.kill()
    until(lambda: is_gone(simulator) and not (tmp_path / "scratch").exists())
    result = tmp_path / "result"
    if ending == "hangs":
        assert "holds the GIL" in result.read_text() and "in hold_the_gil" in result.read_text()
    else:
        assert (result.exists() and result.read_text()) == (ending == "is killed" and "no reason")
