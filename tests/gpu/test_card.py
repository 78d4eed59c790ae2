"""The whole product on a real card. `make test-gpu` runs these."""

import pytest
import torch

from tests.algorithms.rigs import trainer_of
from tests.algorithms.test_compiling import PPO, REPLAY
from tests.commands import points_of, result_of, train
from tests.gpu.test_sampling import needs_gpu
from tests.gpu.test_stand_in import MASKED, ONE_CARD
from tests.workers.support import planned

pytestmark = needs_gpu


@pytest.mark.parametrize(
    "args",
    [
        "gpu=learner",
        "gpu=env",
        "gpu=auto",
        "gpu=all evaluation.every_steps=8192",
        "gpu=all algo.compile=true",
        "gpu=all algo.precision=bf16",
        "gpu=all parallel=workers parallel.workers=2",
        "gpu=all parallel=data_parallel parallel.workers=2",
        "gpu=learner algo.num_learners=1",
    ],
)
def test_it_learns_the_example(tmp_path, args):
    train(tmp_path, "env=batched", "stop.return_mean=150", "stop.env_steps=200000", *args.split())
    assert result_of(tmp_path)["return_mean"] >= 150
    assert any(key.startswith("gpu/") for key in points_of(tmp_path)[-1])


@pytest.mark.parametrize(
    "args", [PPO, f"algo=dqn {REPLAY}", f"algo=sac {REPLAY} +env.kwargs.continuous=true"]
)
def test_the_update_replays_as_a_cuda_graph_and_equals_the_plain_one(tmp_path, args):
    def weights(compile):
        config, plan = planned(MASKED, "gpu=all", args, f"algo.compile={compile}", nodes=ONE_CARD)
        with trainer_of(config, plan, tmp_path) as job:
            job.iterate()
            job.iterate()
            with torch.profiler.profile() as profile:
                job.iterate()
            assert any("cudaGraphLaunch" in each.name for each in profile.events()) == compile
            return job.policies.policies["agent"].weights

    torch.testing.assert_close(weights(True), weights(False), rtol=1e-2, atol=1e-3)
