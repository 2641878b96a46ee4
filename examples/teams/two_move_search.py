"""An opponent for Connect Four that looks two moves ahead: its own, and the reply.

It wins if it can, and otherwise plays at random among the moves after which the other cannot win.
"""

import numpy as np

_LINES = np.array(
    [
        [(row + i * down, column + i * right) for i in range(4)]
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
        for row in range(6 - 3 * down)
        for column in range(7)
        if 0 <= column + 3 * right < 7
    ]
)


def dropped(board, column, player):
    """The board has 0 where it is empty, and its top row first."""
    board = board.copy()
    board[np.flatnonzero(board[:, column] == 0)[-1], column] = player
    return board


def winning_moves(board, player):
    def wins(after):
        return (after[_LINES[..., 0], _LINES[..., 1]] == player).all(1).any()

    return [x for x in np.flatnonzero(board[0] == 0) if wins(dropped(board, x, player))]


def play(observation):
    own, other = np.moveaxis(observation["observation"], -1, 0)
    board, moves = own - other, np.flatnonzero(observation["action_mask"])
    safe = (x for x in moves if not winning_moves(dropped(board, x, 1), -1))
    return np.random.choice(winning_moves(board, 1) or list(safe) or moves)
