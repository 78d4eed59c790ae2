"""Generalised advantage estimation over rows that lie piece after piece."""

import torch
from torch import Tensor


def estimate_advantages(
    rewards: Tensor, values: Tensor, last: Tensor, end_values: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """[R] from [R] columns. `end_values` is [P]: what follows each piece is worth, 0 after a termination."""
    next_values = values.roll(-1)
    next_values[last] = end_values
    advantages = rewards + gamma * next_values - values
    # Each pass doubles the number of terms summed, so a piece of T rows takes log2(T) passes, not T.
    decay, reach = torch.where(last, 0.0, gamma * lambda_), 1
    while decay.any():
        advantages = advantages + decay * advantages.roll(-reach)
        decay = decay * decay.roll(-reach)
        reach *= 2
    return advantages
