"""A `SubspaceAnalysis` of any data.

Gaps are first filled by stochastic EM (Celeux and Diebolt 1985): by draws from a subspace model,
which is then estimated again from the result.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from statefit.data.records import Data
from statefit.data.summary import summarise
from statefit.errors import DataError
from statefit.fitting.linear import gaps
from statefit.fitting.linear.request import Request
from statefit.fitting.linear.subspace_analysis import SubspaceAnalysis
from statefit.states.kalman.fast.collapsing import is_many
from statefit.states.kalman.likelihood import loglik
from statefit.states.scaling import Scaling

_MOST_ROUNDS = 40
_TRIAL_ROUNDS = 6
"""Rounds after which only the better of two first fillings goes on."""


def analyse(data: Data, request: Request, scaling: Scaling | None = None) -> SubspaceAnalysis:
    """In these units, or else in the data's own."""
    if data.dt is None:
        raise DataError(
            "the data are unevenly sampled; put them on a regular grid with NaN for missing"
            " outputs, or fit a GreyBox(continuous=True)"
        )
    scaling = scaling or (Scaling.of(data) if request.offsets else Scaling.of(data, 0.0, 0.0))
    if not gaps.has_gaps(data):
        return SubspaceAnalysis(data, scaling, request)
    return _analyse_with_gaps(gaps.trimmed(data[: gaps.MOST_FILLED]), scaling, request)


def _analyse_with_gaps(data: Data, scaling: Scaling, request: Request) -> SubspaceAnalysis:
    """Alternate between drawing the gaps from a model and fitting the next one to the result."""
    if not gaps.has_gaps(data):
        return SubspaceAnalysis(data, scaling, request)
    # Filling lets outputs foresee inputs, so questions of what comes first are settled before it.
    causal = SubspaceAnalysis(gaps.held(data), scaling, request)
    request = replace(request, feedback=causal.feedback, same_sample=causal.same_sample)
    # Interpolation suits slow signals, but where gaps recur it takes a fast mode for its slow
    # alias.
    fills = [gaps.interpolated(data)]
    if summarise(data).count.min() < 0.75 * len(data):
        fills.append(gaps.at_mean(data))
    runs = [_rounds(data, fill, scaling, request) for fill in fills]
    trials = [max(islice(run, _TRIAL_ROUNDS), key=_likelihood) for run in runs]
    leader = max(range(len(runs)), key=lambda i: _likelihood(trials[i]))
    best = max(chain([trials[leader]], runs[leader]), key=_likelihood)
    return SubspaceAnalysis(best.filled, scaling, request)


class _Round(NamedTuple):
    loglik: float
    filled: Data
    """What the model of that likelihood came from."""


_likelihood = attrgetter("loglik")


def _rounds(data: Data, filled: Data, scaling: Scaling, request: Request) -> Iterator[_Round]:
    """Until two in a row bring no clear gain."""
    rng, best, failures = np.random.default_rng(0), -np.inf, 0
    # The model that fills the gaps must not share the limits of the one that is asked for.
    unconstrained = replace(request, past=None, future=None, weighting=None, feedthrough=None)
    for _ in range(2 if gaps.has_few_gaps(data) else _MOST_ROUNDS):
        analysis = SubspaceAnalysis(filled, scaling, unconstrained)
        order = max(analysis.likely_order, request.order or 1)
        form = analysis.start(order).invertible()
        W = form.noise_cov
        if is_many(data.n_outputs, order):
            # So many outputs are affordable only with independent noise.
            W[order:], W[:, order:] = 0.0, 0.0
            W[order:, order:] = np.diag(form.cov.diagonal())
        matrices = scaling.matrices(form.system, W, np.zeros(order), np.eye(order))
        value = loglik(matrices, data)
        yield _Round(value, filled)
        failures = 0 if value > best + 1 + 1e-4 * len(data) else failures + 1
        best = max(best, value)
        if failures == 2 or not np.isfinite(value):
            return
        filled = gaps.drawn(matrices, data, rng)
