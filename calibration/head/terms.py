"""Side inputs as the terms of a linear model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...runtime.bundle.factors import BOX, SideInput
from ...runtime.guarantee.intervals import Floats

_LEAST_SIZE = 1e-4
_EDGE = 0.01  # within this share of the frame's edge a box is more and more likely to be cut

# Each row has the weights of (left, top, width, height), an offset, and a floor.
_BOX_TERMS = np.array(
    [
        [0, 0, 1, 0, 0, _LEAST_SIZE],  # width and height, whose logarithms are taken
        [0, 0, 0, 1, 0, _LEAST_SIZE],
        [0, 1, 0, 0, 0, 0],  # top and bottom
        [0, 1, 0, 1, 0, 0],
        [1, 0, 0.5, 0, -0.5, 0],  # how far right, and how far left, of the centre
        [-1, 0, -0.5, 0, 0.5, 0],
        [-1, 0, 0, 0, _EDGE, 0],  # cut at the left, top, right and bottom
        [0, -1, 0, 0, _EDGE, 0],
        [1, 0, 1, 0, _EDGE - 1, 0],
        [0, 1, 0, 1, _EDGE - 1, 0],
    ]
)


@dataclass(frozen=True)
class Terms:
    """`maximum(inputs @ mixing + offset, floor)` [n, T], and then the logarithms of the first `logs` columns.

    The inputs are first brought within `limits` [2, S], so that a row far outside training stays finite.
    A box gives its geometry, in which the logarithm of a distance is nearly linear. Any other input is a term,
    and so is its logarithm if it was always positive.
    """

    mixing: Floats
    offset: Floats
    floor: Floats
    logs: int
    limits: Floats

    @staticmethod
    def of(inputs: Sequence[SideInput]) -> "Terms":
        count = len(inputs)
        boxed = tuple(each.name for each in inputs[: len(BOX)]) == BOX
        plain = np.eye(count)
        logged = []
        linear = []
        if boxed:
            rows = [[*row[:-2], *np.zeros(count - len(BOX)), *row[-2:]] for row in _BOX_TERMS]
            logged = rows[:2]
            linear = rows[2:]
        for i in range(len(BOX) if boxed else 0, count):
            low, high = inputs[i].span
            middle = (low + high) / 2
            linear.append([*plain[i], -middle, inputs[i].allowed[0] - middle])
            if low > 0:
                logged.append([*plain[i], 0, low / 2])
        table = np.reshape([*logged, *linear], (len(logged) + len(linear), count + 2))
        limits = np.reshape([each.allowed for each in inputs], (count, 2)).T
        return Terms(table[:, :-2].T, table[:, -2], table[:, -1], len(logged), limits)

    def __call__(self, inputs: Floats) -> Floats:
        terms = np.maximum(inputs.clip(*self.limits) @ self.mixing + self.offset, self.floor)
        terms[:, : self.logs] = np.log(terms[:, : self.logs])
        return terms
