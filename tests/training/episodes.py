import numpy as np

from rlops.sampling.transitions import Episodes


def episodes_of(rows, agents=1):
    """Each row is (returns by agent, length, task)."""
    returns, lengths, tasks = ([row[column] for row in rows] for column in range(3))
    return Episodes(
        np.array(returns, float).reshape(-1, agents), np.array(lengths), np.array(tasks), np.arange(len(rows))
    )
