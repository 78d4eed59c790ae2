import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlops.envs.build import EnvShard, build_env, build_model
from rlops.models.assignment import new_policy_set
from rlops.models.network import make_policy
from rlops.sampling.sampler import Sampler
from rlops.workers.shared_model.batcher import DynamicBatcher
from tests.workers.support import DRIFT, NETWORK, planned
from tests.workers.test_shared_model import at_once

SLOTS, STEPS = 64, 10
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
# On the CPU these check the tests themselves, wherever they run.
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


class CopiesToHost(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        from_gpu = any(isinstance(each, torch.Tensor) and each.is_cuda for each in arguments)
        if from_gpu and isinstance(result, torch.Tensor) and not result.is_cuda:
            self.shapes.append(tuple(result.shape))
        return result


def sampler_on(device):
    config, _ = planned(DRIFT, NETWORK)
    env = build_env(config, EnvShard(SLOTS, seed=0, device=device), build_model(config, device))
    policy_set = new_policy_set(config, env.agents, False, None)
    return Sampler(
        env, {name: make_policy(each) for name, each in policy_set.policies.items()}, policy_set.assignment, 0
    )


@DEVICES
def test_an_env_is_sampled_on_its_own_device(device):
    (transitions,) = sampler_on(device).sample(STEPS).transitions.values()
    rows = transitions.rows
    assert {each.device.type for each in rows.values()} == {device}
    network = build_model(planned(DRIFT, NETWORK)[0], "cpu")
    expected = network(rows["obs"].cpu() + rows["actions"].cpu()[:, None])["next"][:, 0]
    assert len(expected) == SLOTS * STEPS
    torch.testing.assert_close(rows["rewards"].cpu(), expected, atol=1e-4, rtol=1e-4)


@needs_gpu
def test_a_step_brings_only_its_done_flags_to_the_host():
    sampler, copies = sampler_on("cuda"), []
    sampler.sample(1)
    for steps in (STEPS, 2 * STEPS):
        with CopiesToHost() as mode:
            sampler.sample(steps)
        copies.append(mode.shapes)
    assert len(copies[1]) - len(copies[0]) == copies[1].count((SLOTS,)) - copies[0].count((SLOTS,)) == STEPS


@DEVICES
def test_a_shared_model_merges_on_its_device(device):
    config, inputs = planned(DRIFT, NETWORK)[0], [torch.zeros(3, 4), torch.ones(3, 4)]
    merger = DynamicBatcher(build_model(config, device), device, 1, clients=2)
    found = [each.result() for each in at_once(merger, inputs)]
    torch.testing.assert_close(found, list(map(build_model(config, "cpu"), inputs)), atol=1e-4, rtol=1e-4)
    assert merger.metrics()["model/batch_fill"] == 1
