"""One variable for black boxes in discrete and in continuous time.

    w = (a x + b) / (c x + d)

maps the unit circle of x = z, or the imaginary axis of x = s, onto the unit circle, with the median
frequency at w = j. It keeps order and stability, and it spreads a narrow band round the circle,
where powers of w are well conditioned (McKelvey, Akcay and Ljung, 1996).
"""

from typing import NamedTuple

import numpy as np

from statefit.numerics.arrays import Array


class Plane(NamedTuple):
    x: Array
    a: float
    b: float
    c: float
    d: float
    dt: float | None
    """None for the plane of s."""

    @classmethod
    def of(cls, frequencies: Array, dt: float | None) -> "Plane":
        s, middle = 2j * np.pi * frequencies, np.pi * np.median(frequencies[frequencies > 0])
        if dt is None:
            return cls(s, 0.5 / middle, 1.0, -0.5 / middle, 1.0, None)
        pole = np.tan(middle * dt - np.pi / 4)
        return cls(np.exp(s * dt), 1.0, pole, pole, 1.0, dt)

    @property
    def w(self) -> Array:
        return (self.a * self.x + self.b) * self.factor

    @property
    def factor(self) -> Array:
        """C inv(w I - A) B times this has no feedthrough as a function of x."""
        return 1 / (self.c * self.x + self.d)

    def transition(self, A: Array) -> Array:
        """From that of a model in x."""
        identity = np.eye(len(A))
        return np.linalg.solve(self.c * A + self.d * identity, self.a * A + self.b * identity)

    def restored(self, system: Array, n: int, feedthrough: bool) -> Array:
        """[[A, B], [C, D]] in x, from that in w."""
        A, B, C, D = system[:n, :n], system[:n, n:], system[n:, :n], system[n:, n:]
        E = np.linalg.inv(self.a * np.eye(n) - self.c * A)
        if feedthrough:
            C, D = (self.a * self.d - self.b * self.c) * C @ E, D + self.c * C @ E @ B
        return np.block([[E @ (self.d * A - self.b * np.eye(n)), E @ B], [C, D]])
