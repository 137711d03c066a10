"""Simulating a linear model, and fitting the state that a simulation should start from."""

from dataclasses import replace

import numpy as np

from statefit.data.records import Data
from statefit.models.matrices import Matrices, apply
from statefit.numerics.arrays import Array
from statefit.numerics.recursions import state_sequence
from statefit.states.kalman.batches import check_channels, model_inputs
from statefit.states.kalman.initialisation import prior
from statefit.states.kalman.plan import prepare
from statefit.states.kalman.system import System


def simulate_record(
    matrices: Matrices, number: int, u: Array, x0: Array | None, rng: np.random.Generator | None
) -> tuple[Array, Array]:
    """Outputs and states of record `number`; without `rng`, free of noise."""
    n, _, p = matrices.sizes
    which = np.zeros(1, np.int64) if matrices.which is None else matrices.which[number]
    theta = matrices.theta[which]
    drive = apply(theta[:, :, n:-1], model_inputs(u, matrices.lookahead)) + theta[:, :, -1]
    start = matrices.x0 if x0 is None else x0
    if rng is not None:
        if "system" not in matrices.derived:
            matrices.derived["system"] = System(matrices.theta, matrices.noise_cov, n, p)
        system = matrices.derived["system"]
        drive += apply(system.noise[which, :, : n + p].mT, rng.standard_normal(drive.shape))
        # A diffuse start has no law to draw from.
        if x0 is None and matrices.law != "diffuse":
            if "start" not in matrices.derived:
                matrices.derived["start"] = prior(system, matrices.P0).root
            start = start + rng.standard_normal(n) @ matrices.derived["start"]
    x = np.ascontiguousarray(
        state_sequence(matrices.theta[:, :n, :n], start, drive[:-1, :n], which)
    )
    with np.errstate(over="ignore", invalid="ignore"):
        return apply(theta[:, n:, :n], x) + drive[:, n:], x


def fitted_starts(matrices: Matrices, data: Data) -> Array:
    """(records, n): the x0 that the filter starts each record from."""
    ready, groups = prepare(matrices, data)
    starts = np.empty((len(data.records), ready.system.n))
    for batch in groups:
        starts[batch.members] = ready.start(batch).mark.means[:, : ready.system.n]
    return starts


def without_feedback(matrices: Matrices, deviations: Array) -> Matrices:
    """The model whose predictor simulates, and whose fitted x0 minimises the weighted error."""
    n, _, p = matrices.sizes
    check_channels(p, len(deviations), "outputs")
    noise_cov = np.zeros_like(matrices.noise_cov)
    noise_cov[:, n:, n:] = np.diag(deviations**2)
    return replace(matrices, noise_cov=noise_cov, P0="free")
