"""Random stable systems with white input, in three sizes."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

import statefit as sf


class Size(NamedTuple):
    states: int
    inputs: int
    outputs: int
    samples: int
    horizon: int


SIZES = {
    "S": Size(2, 1, 1, 1_000, 10),
    "M": Size(8, 3, 3, 10_000, 20),
    "L": Size(20, 5, 5, 100_000, 30),
}


def random_system(rng, states, inputs, outputs, radii=(0.5, 0.97)):
    """Poles at random angles, in a random orthogonal basis; noise about a third of the signal."""
    blocks = []
    while (left := states - sum(map(len, blocks))) > 0:
        radius, angle = rng.uniform(*radii), rng.uniform(0.05, 3.0)
        cos, sin = radius * np.cos(angle), radius * np.sin(angle)
        blocks.append([[cos, sin], [-sin, cos]] if left > 1 else [[radius]])
    basis = np.linalg.qr(rng.standard_normal((states, states)))[0]
    return sf.LinearModel(
        A=basis @ scipy.linalg.block_diag(*blocks) @ basis.T,
        B=rng.standard_normal((states, inputs)),
        C=rng.standard_normal((outputs, states)),
        D=rng.standard_normal((outputs, inputs)),
        Q=0.1,
        R=0.1,
    )


def workload(size, seed=0, missing=0.0):
    """A system and a record of it."""
    size, rng = SIZES.get(size, size), np.random.default_rng(seed)
    system = random_system(rng, size.states, size.inputs, size.outputs)
    return system, record(system, size.samples, rng, missing)


def record(system, samples, rng, missing=0.0):
    u = rng.standard_normal((samples, system.n_inputs))
    y = sf.simulate(system, u, rng=rng).y
    return sf.Data(np.where(rng.random(y.shape) < missing, np.nan, y), u)
