"""PPO with one changed line: dual clipping (Ye et al., 2020) also bounds the push away from a bad action.

rlops launch algo=examples/dual_clip.py:DualClip algo.floor=2
"""

import rlops


class DualClip(rlops.PPO):
    floor: float = 3

    def surrogate(self, ratio, advantages):
        return super().surrogate(ratio, advantages).maximum(-self.floor * advantages.abs())
