"""Sampling with the env and the policy on a GPU, beside the same on the CPU. It needs no Ray.

python -m benchmarks.gpu
"""

import time

import torch
from torch import nn

from benchmarks.envs import NetworkEnv
from rlops.envs.adapters.native import NativeEnv
from rlops.envs.options import EnvOptions
from rlops.models.network import dense_stack
from rlops.sampling.batches import BatchBuilder
from rlops.sampling.distributions import Categorical
from rlops.sampling.policy import Policy
from rlops.sampling.sampler import Sampler


class Network:
    """A 64x64 network whose first output is the value and whose others are the logits."""

    initial_state = None

    def __init__(self):
        self.layers = nn.Sequential(
            nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 5)
        )
        self.run = dense_stack(list(self.layers))

    def outputs(self, obs, state):
        return self.run(obs)[:, 1:], None

    def values(self, obs, state):
        return self.run(obs)[:, 0]

    def move_to(self, device):
        self.layers.to(device)


def steps_per_second(device, slots, seconds):
    policy = Policy(Network(), Categorical(4))
    sampler = Sampler(
        NativeEnv(NetworkEnv(slots, device=device), (), EnvOptions()), {"p": policy}, {"agent": "p"}, 0
    )

    def fragment():
        rollout = sampler.sample(32)
        batch = BatchBuilder(rollout.transitions["p"], policy).with_advantages(0.99, 0.95)
        # Reading a value waits for the device.
        batch["advantages"][-1].item()
        return rollout.env_steps

    fragment()
    steps, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        steps += fragment()
    return steps / (time.perf_counter() - started)


def main():
    has_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if has_gpu else "No GPU here, so only the CPU is measured.")
    print("| Slots | CPU steps/s | GPU steps/s | Ratio |\n|---|---|---|---|")
    for slots in (1024, 4096, 16384) if has_gpu else (1024, 4096):
        cpu = steps_per_second("cpu", slots, 3)
        gpu = steps_per_second("cuda", slots, 3) if has_gpu else None
        print(
            f"| {slots:,} | {cpu:,.0f} |", f"{gpu:,.0f} | {gpu / cpu:.1f} |" if gpu else "- | - |", flush=True
        )


if __name__ == "__main__":
    main()
