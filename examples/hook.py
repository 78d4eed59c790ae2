"""Scores a saved CartPole policy on several cores, and reads the env itself at every step.

rlops evaluate run=RUN workers=2 hook=examples/hook.py:on_step
"""

import math


def on_step(env, step):
    cartpole = env.unwrapped
    position, _, angle, _ = cartpole.state
    return {
        "tilt_degrees": abs(math.degrees(angle)),
        "track_left": cartpole.x_threshold - abs(position),
        "pushed_right": step.action == 1,
    }
