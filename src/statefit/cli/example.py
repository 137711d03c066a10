"""`statefit example`: measurements of a simulated rig, to try the other commands on."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from statefit.cli.csv_table import Table
from statefit.cli.output import Output
from statefit.cli.parser import UsageError
from statefit.cli.terminal import quoted
from statefit.io.writing import replacing
from statefit.numerics.arrays import Array

_SAMPLES, _DT = 2000, 2.0
# A heater warms the air in a duct, and the air warms the wall. The fan's flow rings after a change.
_A = np.array([[0.8, 0.1, -0.1, 0], [0.04, 0.94, 0, 0], [0, 0, 0.75, 0.4], [0, 0, -0.4, 0.75]])
_B = np.array([[0.05, 0], [0, 0], [0, 0], [0, 0.2]])


def example(args: Namespace, output: Output) -> None:
    parts: list[bytes] = []
    table = Table(["heater", "fan", "air", "wall"], [_DT * np.arange(_SAMPLES)], [_signals()])
    table.write(parts.append)
    content, path = b"".join(parts), Path(args.out).expanduser()
    if path.is_file() and (path.stat().st_size != len(content) or path.read_bytes() != content):
        raise UsageError(f"{args.out!r} exists, and is not the example; choose another path")
    with replacing(path, None) as file:
        file.write(content)
    columns = "--inputs heater,fan --outputs air,wall --time time"
    output.add(
        f"Wrote {args.out}: {_SAMPLES} samples, {_DT:g} s apart, of a simulated air heater with"
        f" {len(_A)} states. Next:\n\n  statefit identify {quoted(args.out)} {columns}",
        out=args.out,
        samples=_SAMPLES,
        dt=_DT,
        poles=np.linalg.eigvals(_A),
    )


def _signals() -> Array:
    rng = np.random.default_rng(1)
    heater, fan = (rng.integers(-20, 21, _SAMPLES // held).repeat(held) for held in (25, 8))
    u = np.column_stack([heater, fan])
    drive = u @ _B.T + rng.normal(0, [0.03, 0.01, 0.1, 0.1], (_SAMPLES, len(_A)))
    x = np.zeros((_SAMPLES, len(_A)))
    for t in range(_SAMPLES - 1):
        x[t + 1] = _A @ x[t] + drive[t]
    y = x[:, :2] + rng.normal(0, 0.05, (_SAMPLES, 2))
    return np.column_stack([u + 50, (y + np.array([45, 32])).round(3)])
