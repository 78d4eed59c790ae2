"""Random play that can be repeated."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlops.envs.contract import LocalEnv
from rlops.envs.seeding import slot_seeds

Trace = list[Tensor]
"""Per step, [N, ...]: all that each slot showed."""


@dataclass
class Player:
    """A slot's actions depend only on its own number in `hands`, and on what is legal."""

    env: LocalEnv
    hands: list[int]
    task: int | None

    def start(self, seed: int) -> None:
        self._randoms = [np.random.default_rng(hand) for hand in self.hands]
        self.env.restart(slot_seeds(seed, 0, self.env.slots), self._tasks(self.env.slots))
        # A restart leaves the results of the step before it.
        for result in (self.env.frame.reward, self.env.frame.terminated, self.env.frame.truncated):
            result.zero_()

    def step(self) -> tuple[float, float]:
        """The seconds that the env took: on the clock, and of this process's CPU."""
        actions = [self._choose(agent) for agent in range(len(self.env.agents))]
        clock, cpu = time.perf_counter(), time.process_time()
        self.env.step(actions)
        # Reading a result waits for a GPU to finish.
        self.env.frame.done.any().item()
        return time.perf_counter() - clock, time.process_time() - cpu

    def reset(self, slots: np.ndarray | None = None) -> list[int]:
        """Reset these slots, or those that have ended. Returns which."""
        slots = self.env.frame.done.nonzero()[:, 0].cpu().numpy() if slots is None else slots
        if len(slots):
            self.env.reset(slots, self._tasks(len(slots)))
        return slots.tolist()

    def trace(self, seed: int, steps: int) -> Trace:
        self.start(seed)
        return [self.shown(), *self.onward(steps)]

    def onward(self, steps: int) -> Iterator[Tensor]:
        for _ in range(steps):
            self.step()
            yield self.shown()
            self.reset()

    def shown(self) -> Tensor:
        """The last column says that the slot's episode has ended."""
        frame = self.env.frame
        live = frame.active | frame.terminated | frame.truncated
        seen = [
            obs[:, : agent.observation.size].float().where(due[:, None], 0)
            for agent, obs, due in zip(self.env.agents, frame.obs, live, strict=True)
        ]
        return torch.cat([*seen, frame.reward.T, frame.done[:, None]], dim=1).cpu()

    def _tasks(self, count: int) -> np.ndarray | None:
        return None if self.task is None else np.full(count, self.task)

    def _choose(self, agent: int) -> Tensor:
        codec, mask = self.env.agents[agent].action, self.env.frame.mask[agent]
        width = sum(codec.choices) or (codec.policy_space.shape or (1,))[0]
        draws = np.stack([each.random(width, np.float32) for each in self._randoms])
        noise = torch.as_tensor(draws, device=mask.device)
        if not codec.choices:
            return noise * 2 - 1
        picks = [part.argmax(dim=1) for part in (noise + mask).split(codec.choices, dim=1)]
        return torch.stack(picks, dim=1).reshape(-1, *(codec.policy_space.shape or ()))


def same(first: Trace, second: Trace) -> bool:
    return all(
        torch.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True)
        for one, other in zip(first, second, strict=True)
    )


def of_slot(trace: Trace, slot: int) -> Trace:
    return [step[slot] for step in trace]
