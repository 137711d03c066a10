"""The adjoint's passes over one block of samples; they are also the smoother.

They undo `kalman_forward`, in the letters of `kalman_step`, and sum what the gradient and EM need
for each set of matrices. With z = [x; u; 1] given all the data, and rows for the k targets:

    from the means          by_theta += rho E[z]'   by_noise += rho rho'   gram += E[z] E[z]'
    from the covariances    by_G -= M G P           by_noise -= M          spread_sum += cov(x)
"""

import math

from statefit.numerics.arrays import Array
from statefit.numerics.factors import is_definite, pivoted_cholesky
from statefit.numerics.jit import kernel, subroutine
from statefit.numerics.kalman_forward import SETTLED
from statefit.numerics.kalman_step import prepare_adjoint, weigh
from statefit.numerics.products import add_product, combine, copy_rows, multiply
from statefit.numerics.simd import LANES, load, read, spread, store


@kernel
def prepare_pass(
    lift: Array, closed: Array, cov: Array, steps: Array, index: Array, G: Array, which: Array
) -> None:
    """For each entry of the table: its `lift` and `closed` matrices and the prior covariance."""
    n, k = cov.shape[1], steps.shape[1]
    for t in range(len(index)):
        entry = index[t]
        if t == 0 or entry != index[t - 1]:
            i = which[t] if len(which) else 0
            prepare_adjoint(lift[entry], closed[entry], steps[entry], G[i], k - n)
            multiply(cov[entry], steps[entry - 1, :n, :n].T, steps[entry - 1])


@kernel
def adjoint_mean_pass(
    r: Array,
    lift: Array,
    closed: Array,
    cov: Array,
    index: Array,
    which: Array,
    means: Array,
    count: int,
    u: Array,
    start: int,
    rho: Array,
    z: Array,
    sums: tuple[Array, Array, Array],
    smoothed: Array,
    first: int,
) -> None:
    """Carry each record's r from the end of the block to its start.

    `rho` and `z` hold a few recent rows. Unless empty, `sums` are added to, and `smoothed[record,
    first:]` receives the smoothed state, then as much of rho as fits.
    """
    by_theta, by_noise, gram = sums
    n, k, m = cov.shape[1], lift.shape[1], u.shape[2]
    summing, keeping = len(gram) > 0, smoothed.shape[2] if len(smoothed) else 0
    for record in range(len(means)):
        real = record < count
        forward, carried, held = means[record], r[record], 0
        now, stop, inputs, whole = 0, len(index), u[record if real else 0], n - n % LANES
        while stop:
            # One run of samples that share a step, for as long as the buffers have room.
            entry, begin = index[stop - 1], stop - 1
            while begin and index[begin - 1] == entry and stop - begin < len(z) - held:
                begin -= 1
            back, P, up = closed[entry], cov[entry], lift[entry]
            back_y, up_y = back[n:], up[n:]
            for t in range(stop - 1, begin - 1, -1):
                for c in range(0, n, LANES):
                    value = combine(spread(0.0), forward, t + 1, n, k - n, back_y, c)
                    store(carried, 1 - now, c, combine(value, carried, now, 0, n, back, c))
                if summing or keeping > n:
                    for c in range(0, whole, LANES):
                        store(rho, held, c, load(carried, now, c))
                    for c in range(whole, k, LANES):
                        value = combine(spread(0.0), forward, t + 1, n, k - n, up_y, c)
                        store(rho, held, c, combine(value, carried, now, 0, n, up, c))
                now = 1 - now
                for c in range(0, n, LANES):
                    store(z, held, c, combine(load(forward, t, c), carried, now, 0, n, P, c))
                held += 1
            base = held - (stop - begin)
            for j in range(keeping):
                source, column = (z, j) if j < n else (rho, j - n)
                for s in range(stop - begin):
                    smoothed[record, first + stop - 1 - s, j] = read(source, base + s, column)
            if summing:
                for j in range(m):
                    for s in range(stop - begin):
                        z[base + s, n + j] = read(inputs, start + stop - 1 - s, j) if real else 0.0
                for s in range(base, held):
                    z[s, n + m] = 1.0 if real else 0.0
            stop, i = begin, which[begin] if len(which) else 0
            if held == len(z) or stop == 0 or (len(which) and which[stop - 1] != i):
                if summing:
                    add_product(by_theta[i], 1.0, rho[:held, :k].T, z)
                    add_product(by_noise[i], 1.0, rho[:held, :k].T, rho)
                    add_product(gram[i], 1.0, z[:held, : n + m + 1].T, z)
                held = 0
        copy_rows(carried, carried[now:], 1, 1.0)


@subroutine
def _move_symmetric(out: Array, new: Array) -> bool:
    """out = (new + new') / 2; returns whether that changed it by no more than rounding."""
    unchanged = True
    for i in range(len(out)):
        for j in range(i + 1):
            value = 0.5 * (read(new, i, j) + read(new, j, i))
            if unchanged:
                scale = math.sqrt(abs(read(new, i, i) * read(new, j, j)))
                unchanged = abs(value - read(out, i, j)) <= SETTLED * scale
            out[i, j] = out[j, i] = value
    return unchanged


@kernel
def adjoint_covariance_pass(
    N: Array,
    lift: Array,
    closed: Array,
    cov: Array,
    index: Array,
    which: Array,
    records: float,
    next_cov: Array,
    narrow: Array,
    wide: Array,
    sums: tuple[Array, Array, Array],
    smoothed: Array,
    lagged: Array,
) -> None:
    """Carry N from the end of the block to its start, for this many records.

    `next_cov` is the prior covariance just after the block; `narrow` (4, k, n) and `wide` (k, k)
    are work space. Unless empty, `sums` are added to, and `smoothed[t]` and `lagged[t]` receive
    cov(x[t]) and cov(x[t+1], x[t]) given all the data.
    """
    by_G, by_noise, spread_sum = sums
    summing = len(by_G) > 0
    n, k = cov.shape[1], lift.shape[1]
    weighted, weighted_P, V, spare = narrow[0], narrow[1], narrow[2, :n], narrow[3, :n]
    t, settled = len(index) - 1, False
    while t >= 0:
        entry = index[t]
        back, P, up = closed[entry], cov[entry], lift[entry]
        count = 1
        if settled and index[t + 1] == entry:
            while count <= t and index[t - count] == entry:
                count += 1
        weigh(weighted, N, back)
        if summing or len(lagged):
            multiply(weighted_P, weighted[:, :n], P)
        if len(lagged):
            multiply(V, back[:n, :n], P)
            after = cov[index[t + 1]] if t + 1 < len(index) else next_cov
            add_product(V, -1.0, after[:, :n], weighted_P)
            _repeat(lagged, t, count, V, False)
        i = which[t] if len(which) else 0
        if summing:
            weigh(wide, N, up)
            add_product(by_noise[i], -records * count, up[:, :k].T, wide)
            add_product(by_G[i], -records * count, up[:, :k].T, weighted_P)
        multiply(spare, back[:, :n].T, weighted)
        settled = _move_symmetric(N, spare)
        if summing or len(smoothed):
            multiply(spare, N[:, :n], P)
            copy_rows(V, P, n, 1.0)
            add_product(V, -1.0, P[:, :n], spare)
        if summing:
            for a in range(n):
                for b in range(n):
                    spread_sum[i, a, b] += records * count * read(V, a, b)
        if len(smoothed):
            if not is_definite(V, spare):
                # P - P N P can dip below zero by rounding; rebuilt from a factor, it cannot.
                rank = pivoted_cholesky(weighted, V, 0.0)
                multiply(V, weighted[:rank, :n].T, weighted)
            _repeat(smoothed, t, count, V, True)
        t -= count


@subroutine
def _repeat(out: Array, last: int, count: int, matrix: Array, symmetric: bool) -> None:
    """With `symmetric`, only the upper triangle of the matrix is read."""
    n, first = out.shape[1], out[last]
    for i in range(n):
        for j in range(n):
            first[i, j] = read(matrix, i, j)
        for j in range(i if symmetric else 0):
            first[i, j] = read(matrix, j, i)
    for t in range(last - count + 1, last):
        for i in range(n):
            for j in range(n):
                out[t, i, j] = read(first, i, j)
