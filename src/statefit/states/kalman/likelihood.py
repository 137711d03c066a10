"""The exact log-likelihood of a linear model."""

import numpy as np

from statefit.data.records import Data
from statefit.models.matrices import Matrices
from statefit.numerics.arrays import Array
from statefit.states.kalman.batches import Batch
from statefit.states.kalman.fast.concatenation import Joined
from statefit.states.kalman.fast.parallel_in_time import over_blocks
from statefit.states.kalman.plan import Filter, as_one_record, prepare, trial_filter


def batch_logliks(ready: Filter, batch: Batch) -> Array:
    start = ready.start(batch)
    parts = over_blocks(ready.system, batch, start.mark, lambda _, block: block.logliks)
    return sum(parts[1:], start.loglik + parts[0])


def joined_logliks(varying: Matrices, whole: Joined) -> Array:
    """Of each record, provided that none contradicts the model."""
    ready, (batch,) = prepare(varying, whole.data)
    n, mark = ready.system.n, ready.start(batch).mark
    parts = over_blocks(ready.system, batch, mark, lambda _, block: block.sample_logliks(n)[0])
    return np.add.reduceat(np.concatenate(parts), whole.firsts)


def loglik(matrices: Matrices, data: Data) -> float:
    if many := trial_filter(matrices, data):
        together, plain = many
        total = together.loglik(matrices.x0)
        total += plain.remainder(together.trials.gram) if plain else 0.0
    elif one := as_one_record(matrices, data):
        return loglik(one[0], one[1].data)
    else:
        ready, groups = prepare(matrices, data)
        total = sum(sum(batch_logliks(ready, batch).tolist()) for batch in groups)
    return -np.inf if np.isnan(total) else total
