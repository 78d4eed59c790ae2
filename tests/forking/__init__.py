"""The fork server, which spares the processes of a test their imports."""

import multiprocessing

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.forking.preload"])
