"""Scripted players for PettingZoo's tic-tac-toe and Connect Four.

rlops evaluate run=runs/tictactoe opponent=examples/board_games.py:perfect
"""

import random
from functools import cache

import numpy as np

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def perfect(observation, mask):
    """Tic-tac-toe: any of the moves that are best against a perfect opponent."""
    own, other = observation["observation"].reshape(9, 2).T
    values = move_values(tuple((own - other).tolist()))
    return random.choice([move for move, value in values.items() if value == max(values.values())])


@cache
def move_values(board):
    """1, 0 or -1 for each free cell. The player to move has the cells that hold 1."""
    values = {}
    for move in (cell for cell in range(9) if not board[cell]):
        after = (*board[:move], 1, *board[move + 1 :])
        if any(all(after[cell] == 1 for cell in line) for line in LINES):
            values[move] = 1
        else:
            values[move] = -max(move_values(tuple(-cell for cell in after)).values(), default=0)
    return values


def look_ahead(observation, mask):
    """Connect Four: win at once if it can, else block the opponent's win, else move at random."""
    board, legal = observation["observation"], np.flatnonzero(mask).tolist()
    free_rows = 5 - board.sum(axis=(0, 2))
    for player in (0, 1):
        if urgent := [move for move in legal if makes_four(board[..., player], free_rows[move], move)]:
            return random.choice(urgent)
    return random.choice(legal)


def makes_four(discs, row, column):
    def run(down, right):
        r, c = row + down, column + right
        length = 0
        while 0 <= r < 6 and 0 <= c < 7 and discs[r, c]:
            r, c, length = r + down, c + right, length + 1
        return length

    return any(
        run(down, right) + run(-down, -right) >= 3 for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
    )
