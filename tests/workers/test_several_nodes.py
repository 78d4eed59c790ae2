"""On a Ray of three nodes, two of them with a GPU that is only declared."""

import os
import secrets
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster
from ray.util import placement_group_table

from rlops.backends.local import private_ray_environment
from rlops.envs.build import EnvShard
from rlops.plan.model import Node
from rlops.workers.services import open_env, open_services
from tests.algorithms.rigs import trainer_of
from tests.workers.support import NETWORK, WALK, is_gone, planned, reports, until

NODES = (Node(2), Node(2, gpus=1), Node(2, gpus=1))
SMALL = "algo.train_batch_size=64 algo.minibatch_size=32 algo.num_epochs=2 parallel.envs_per_worker=2"


@pytest.fixture(scope="module")
def gpu_nodes(own_environment):
    # Short, since Ray's sockets lie under it.
    folder = Path(tempfile.mkdtemp(prefix="rlops", dir="/tmp"))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(
        private_ray_environment(folder),
        RAY_TMPDIR=str(folder),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
    )
    cluster = Cluster()
    try:
        nodes = [
            cluster.add_node(num_cpus=node.cpus, num_gpus=node.gpus, wait=False, include_dashboard=False)
            for node in NODES
        ]
        ray.init(address=cluster.address, log_to_driver=False)
        cluster.wait_for_nodes(120)
        yield {node.node_id for node in nodes[1:]}
    finally:
        ray.shutdown()
        cluster.shutdown()
        shutil.rmtree(folder, ignore_errors=True)


def nodes_of(role, services):
    reservation = services.reservation
    placed = placement_group_table(reservation.group)["bundles_to_node_id"]
    return [placed[index] for index, bundle in enumerate(reservation.bundles) if bundle.role == role]


def test_a_second_workers_env_actors_take_its_own_bundles(gpu_nodes, tmp_path):
    layout = "parallel=remote_envs parallel.workers=2 parallel.env_processes=2"
    settings = f"+env.kwargs.reports={tmp_path} +env.model.kwargs.reports={tmp_path}"
    config, plan = planned(WALK, NETWORK, SMALL, layout, settings, nodes=NODES)
    with open_services(config, plan, lambda: None) as services:
        model = services.worker_model(config, plan, "cpu")
        with closing(open_env(config, plan, EnvShard(2, seed=0, first_slot=2), services, model)):
            built = sorted(reports(tmp_path, "env"), key=lambda each: each["slot"])
        assert [each["node"] for each in built] == nodes_of("env", services)[2:]
    # The worker, which only waits, has no copy of the network.
    assert sorted(each["pid"] for each in reports(tmp_path, "model")) == sorted(each["pid"] for each in built)
    assert len(reports(tmp_path, "closed")) == 2


def trained(trainer):
    for steps in (0, 64):
        assert trainer.iterate()["env_steps"] == steps + 64
    return trainer.policies.policies


def test_two_learners_train_as_one_in_their_own_bundles(gpu_nodes, tmp_path):
    config, plan = planned(WALK, SMALL, "algo.num_learners=2 parallel.threads=2", nodes=NODES)
    with trainer_of(config, plan, tmp_path) as trainer:
        ((name, first),) = trainer.policies.policies.items()
        together = trained(trainer)[name].weights
        places = trainer.learners.call(lambda _: ray.get_runtime_context().get_node_id())
        assert sorted(places) == sorted(nodes_of("learner", trainer.services))
        each_learners = trainer.learners.call(lambda learner: learner.weights())
        trainer.learners.write_state(tmp_path)
        trainer.learners.read_state(tmp_path, 128)
    with trainer_of(*planned(WALK, SMALL), tmp_path) as trainer:
        alone = trained(trainer)[name].weights
    np.testing.assert_equal(*each_learners)
    assert all(not np.array_equal(alone[key], first.weights[key]) for key in alone if "weight" in key)
    for key in alone:
        np.testing.assert_allclose(together[key], alone[key], atol=1e-5, err_msg=key)


def test_workers_and_their_children_get_the_gpus_of_their_nodes(gpu_nodes, tmp_path):
    layout = "parallel=subprocess parallel.workers=2 parallel.env_processes=2 gpu=env algo.num_learners=1"
    config, plan = planned(WALK, SMALL, layout, f"+env.kwargs.reports={tmp_path}", nodes=NODES)
    with trainer_of(config, plan, tmp_path) as trainer:
        assert set(nodes_of("worker", trainer.services)) == gpu_nodes
        trained(trainer)
        (place,) = trainer.learners.call(lambda _: ray.get_runtime_context().get_node_id())
        assert place not in gpu_nodes
    built = reports(tmp_path, "env")
    assert {(each["worker"], each["slot"]) for each in built} == {(1, 0), (1, 1), (2, 0), (2, 1)}
    assert {(each["device"], each["cards"]) for each in built} == {("cuda", "0")}
    assert len(reports(tmp_path, "closed")) == len({each["pid"] for each in built}) == 4
    until(lambda: all(is_gone(each["pid"]) for each in built))
