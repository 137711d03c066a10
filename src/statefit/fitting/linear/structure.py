"""Which entries of a linear model an estimator may change."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from statefit.errors import ModelError
from statefit.models.linear import LinearModel
from statefit.numerics.arrays import Array

_NAMES = ("A", "B", "C", "D", "Q", "R", "S", "x0", "y_offset")
_ENTRY = re.compile(r"\s*(\w+)\s*(?:\[\s*(\d+|:)\s*(?:,\s*(\d+|:)\s*)?\])?\s*")


@dataclass(frozen=True, eq=False)
class Structure:
    """`fixed=`, `diagonal=` and `correlated=`, as masks."""

    model: LinearModel
    """The start, with the zeros that the constraints ask for."""
    held: Mapping[str, Array]
    """A mask of the fixed entries of each matrix."""
    constrained: bool
    """Whether anything but D = 0, the offsets and the first state was constrained."""

    @classmethod
    def of(
        cls, model: LinearModel, fixed: Any, diagonal: Any, correlated: bool | None
    ) -> "Structure":
        held, changes = _masks(model, fixed), {}
        for name in (diagonal,) if isinstance(diagonal, str) else diagonal or ():
            if name not in ("Q", "R"):
                raise ModelError(f"diagonal takes 'Q', 'R' or both, not {name!r}")
            off = ~np.eye(len(held[name]), dtype=bool)
            changes[name] = np.where(off & ~held[name], 0.0, getattr(model, name))
            held[name] |= off
        for name in "QR":
            # A variance that is fixed at zero leaves no room for covariances.
            silent = held[name].diagonal() & (getattr(model, name).diagonal() == 0)
            held[name] |= held[name].T | silent | silent[:, None]
            held["S"] |= silent[:, None] if name == "Q" else silent
        if correlated is False or (correlated is None and changes and not held["S"].any()):
            changes["S"] = np.zeros_like(model.S)
        # Outputs cannot tell S from Q and R, and fixed entries give the states and R a meaning.
        tied = any(held[name].any() for name in "QR" + "ABC" * (not model.S.any()))
        if correlated is False or (correlated is None and tied):
            held["S"][:] = True
        if changes:
            model = model.replace(**changes)
        constrained = any(held[name].any() for name in "ABCQRS") or held["D"].any()
        return cls(model, held, bool(constrained))

    @property
    def free_theta(self) -> Array:
        """Over [[A, B, c], [C, D, d]], with c held."""
        held, n = self.held, self.model.order
        rows = (
            [held["A"], held["B"], np.ones((n, 1), bool)],
            [held["C"], held["D"], held["y_offset"][:, None]],
        )
        return ~np.concatenate([np.hstack(row) for row in rows])

    @property
    def free_noise(self) -> Array:
        held = self.held
        return ~np.concatenate(
            [np.hstack([held["Q"], held["S"]]), np.hstack([held["S"].T, held["R"]])]
        )

    @property
    def scalable(self) -> bool:
        """Whether the state can be multiplied by a number without breaking a constraint."""
        return not any(getattr(self.model, name)[self.held[name]].any() for name in "BCQS")


def _masks(model: LinearModel, fixed: Any) -> dict[str, Array]:
    held = {name: np.zeros(getattr(model, name).shape, bool) for name in _NAMES}
    if isinstance(fixed, str) or not isinstance(fixed, Iterable | None):
        fixed = [fixed]
    masks = fixed if isinstance(fixed, Mapping) else None
    for key in fixed or ():
        match = _ENTRY.fullmatch(str(key))
        if match is None or match[1] not in held:
            raise ModelError(
                f"cannot fix {key!r}; name one of {_NAMES}, or an entry such as 'C[0, 1]'"
            )
        target, mask = held[match[1]], np.asarray(True if masks is None else masks[key])
        place = tuple(
            slice(None) if part == ":" else int(part) for part in match.groups()[1:] if part
        )
        if mask.dtype != bool:
            raise ModelError(
                f"fixed[{key!r}] must be True, or a mask that is True at the fixed entries; their"
                " values come from the model"
            )
        try:
            target[place] |= (
                mask.reshape(target.shape) if mask.size == target.size and not place else mask
            )
        except (IndexError, ValueError):
            raise ModelError(
                f"fixed[{key!r}] does not fit {match[1]}, of shape {target.shape}"
            ) from None
    return held


def splits_into_blocks(free: Array, W: Array) -> bool:
    """Whether the free entries form whole diagonal blocks, uncorrelated with all else."""
    rows = free.any(1)
    if free.all() or (
        np.count_nonzero(free) == np.count_nonzero(free.diagonal())
        and not W[rows][~free[rows]].any()
    ):
        return True
    linked = free.astype(float)
    return bool(((linked @ linked > 0) == free).all() and not W[rows][~free[rows]].any())
