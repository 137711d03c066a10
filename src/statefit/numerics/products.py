"""Products of small padded matrices, for kernels.

The left factor may be any view and sets the sizes. The right factor and the result are padded
arrays, or runs of their rows; the narrower of the two sets the number of columns.
"""

from typing import Any

from statefit.numerics.arrays import Array
from statefit.numerics.jit import inlined, subroutine
from statefit.numerics.simd import LANES, any_layout, fma, load, read, spread, store


@subroutine
def _product(out: Array, a: Array, b: Array, scale: float, keep: bool, lower: bool) -> None:
    rows, width = len(a), min(out.shape[1], b.shape[1])
    for i0 in range(0, rows, 4):
        # Four rows at a time; past the end, the last row is done again with the same result.
        i1, i2, i3 = min(i0 + 1, rows - 1), min(i0 + 2, rows - 1), min(i0 + 3, rows - 1)
        inner = i3 + 1 if lower else a.shape[1]
        for j in range(0, width, 2 * LANES):
            s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = spread(0.0)
            if j + LANES < width:
                for k in range(inner):
                    left, right = load(b, k, j), load(b, k, j + LANES)
                    a0, a1, a2, a3 = read(a, i0, k), read(a, i1, k), read(a, i2, k), read(a, i3, k)
                    s0, s1, s2, s3 = (
                        fma(a0, left, s0),
                        fma(a1, left, s1),
                        fma(a2, left, s2),
                        fma(a3, left, s3),
                    )
                    t0, t1, t2, t3 = (
                        fma(a0, right, t0),
                        fma(a1, right, t1),
                        fma(a2, right, t2),
                        fma(a3, right, t3),
                    )
                put_rows(out, (i0, i1, i2, i3), j + LANES, (t0, t1, t2, t3), scale, keep)
            else:
                for k in range(inner):
                    left = load(b, k, j)
                    s0, s1 = fma(read(a, i0, k), left, s0), fma(read(a, i1, k), left, s1)
                    s2, s3 = fma(read(a, i2, k), left, s2), fma(read(a, i3, k), left, s3)
            put_rows(out, (i0, i1, i2, i3), j, (s0, s1, s2, s3), scale, keep)


@inlined
def put_rows(out: Array, rows: Any, j: int, sums: Any, scale: float, keep: bool) -> None:
    """Write four registers, scaled, to column j of four rows; with `keep`, add them."""
    o0 = o1 = o2 = o3 = spread(0.0)
    if keep:
        o0, o1 = load(out, rows[0], j), load(out, rows[1], j)
        o2, o3 = load(out, rows[2], j), load(out, rows[3], j)
    store(out, rows[0], j, fma(scale, sums[0], o0))
    store(out, rows[1], j, fma(scale, sums[1], o1))
    store(out, rows[2], j, fma(scale, sums[2], o2))
    store(out, rows[3], j, fma(scale, sums[3], o3))


@inlined
def multiply(out: Array, a: Array, b: Array, lower: bool = False) -> None:
    """out = a @ b; `lower` promises that a is square and lower triangular."""
    _product(out, any_layout(a), b, 1.0, False, lower)


@inlined
def add_product(out: Array, scale: float, a: Array, b: Array) -> None:
    """out += scale * a @ b"""
    _product(out, any_layout(a), b, scale, True, False)


@inlined
def combine(total: Any, a: Array, row: int, first: int, count: int, b: Array, column: int) -> Any:
    """total + a[row, first : first + count] @ b[:count], for one register of b's columns."""
    # Two sums, because in a recursion the wait for each addition is what takes the time.
    other = spread(0.0)
    k = 0
    while k + 1 < count:
        total = fma(read(a, row, first + k), load(b, k, column), total)
        other = fma(read(a, row, first + k + 1), load(b, k + 1, column), other)
        k += 2
    if k < count:
        total = fma(read(a, row, first + k), load(b, k, column), total)
    return fma(1.0, other, total)


@subroutine
def copy_rows(out: Array, source: Array, rows: int, scale: float) -> None:
    """out[:rows] = scale * source[:rows]"""
    for i in range(rows):
        for j in range(0, min(out.shape[1], source.shape[1]), LANES):
            store(out, i, j, fma(scale, load(source, i, j), 0.0))
