"""PPO as one plain PyTorch loop, with no framework, logging or checks."""

import gymnasium
import numpy as np
import torch
from torch import nn

from benchmarks import workloads as settings
from benchmarks.peers import Batch, Points, arguments


class Copies:
    """A CartPole-v1 for each slot, stepped in turn."""

    def __init__(self, slots):
        self.envs = [gymnasium.make("CartPole-v1", disable_env_checker=True) for _ in range(slots)]
        self.env = self.envs[0]

    def reset(self, slots):
        return np.stack([self.envs[slot].reset()[0] for slot in slots])

    def step(self, actions):
        results = [env.step(action)[:4] for env, action in zip(self.envs, actions.tolist(), strict=True)]
        return map(np.array, zip(*results, strict=True))


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@torch.no_grad()
def collect(env, obs, actor, critic, steps):
    rows = []
    for _ in range(steps):
        seen = torch.tensor(obs)
        logs = actor(seen).log_softmax(1)
        actions = torch.multinomial(logs.exp(), 1)
        obs, rewards, terminated, truncated = env.step(actions[:, 0].numpy())
        rewards, done = torch.tensor(rewards, dtype=torch.float32), terminated | truncated
        if (cut := truncated & ~terminated).any():
            rewards[cut] += settings.GAMMA * critic(torch.tensor(obs[cut]))[:, 0]
        if done.any():
            obs[done] = env.reset(np.flatnonzero(done))
        rows.append((seen, actions, logs.gather(1, actions)[:, 0], rewards, torch.tensor(~done)))
    seen, actions, logps, rewards, going = map(torch.stack, zip(*rows, strict=True))
    values = critic(torch.cat([seen, torch.tensor(obs)[None]]))[..., 0]
    advantages = rewards + settings.GAMMA * values[1:] * going - values[:-1]
    for t in reversed(range(steps - 1)):
        advantages[t] += settings.GAMMA * settings.LAMBDA * going[t] * advantages[t + 1]
    standard = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return obs, [each.flatten(0, 1) for each in (seen, actions, logps, standard, advantages + values[:-1])]


def main():
    given, workload = arguments()
    env = (
        Copies(workload.slots)
        if workload.env == settings.PLAIN_ENV
        else Batch(given.workload, workload.slots, given.seed)
    )
    size = env.env.observation_space.shape[0]
    actor, critic = network(size, int(env.env.action_space.n)), network(size, 1)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, settings.LR, fused=True)
    obs, points, env_steps = env.reset(np.arange(workload.slots)), Points(given.points), 0
    while True:
        obs, batch = collect(env, obs, actor, critic, workload.steps)
        for _ in range(workload.epochs):
            for rows in torch.randperm(workload.batch).split(workload.minibatch):
                seen, actions, logps, advantages, targets = (each[rows] for each in batch)
                ratio = (actor(seen).log_softmax(1).gather(1, actions)[:, 0] - logps).exp()
                gain = torch.min(
                    advantages * ratio, advantages * ratio.clamp(1 - settings.CLIP, 1 + settings.CLIP)
                )
                loss = settings.VF_COEFF * (critic(seen)[:, 0] - targets).square().mean() - gain.mean()
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(parameters, settings.GRAD_CLIP, foreach=True)
                optimizer.step()
        env_steps += workload.batch
        points.add(env_steps)


if __name__ == "__main__":
    main()
