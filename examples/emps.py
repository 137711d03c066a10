"""The mass and friction of a positioning axis: the EMPS benchmark of Janot, Gautier and Brunot.

Run as `python examples/emps.py FOLDER`, where FOLDER has DATA_EMPS.mat. The model is fitted to
three cycles of that record, and simulates the fourth. That cycle also chose the friction terms, so
its error is optimistic. A simulation integrates the force twice, so 0.04 N of it makes 3 mm. The
benchmark's test record cannot judge the model: the axis had about 1 N more friction by then.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.io import loadmat

import statefit as sf

CREEP = 1e-3  # m/s: below this speed, dry friction changes its sign smoothly
FILM = 0.03  # m/s: the speed over which it settles, as in Stribeck's curve
MIDDLE = 0.12  # m
CYCLE = 6240  # samples, after which the commanded motion repeats


def drift(x, u, p, t):
    place, speed = x[0] - MIDDLE, x[1]
    direction = np.tanh(speed / CREEP)
    dry = p.coulomb + p.stribeck * np.exp(-direction * speed / FILM) + p.tightening * place
    viscous = p.viscous + p.asymmetry * direction
    load = p.offset + p.creeping * t + p.spring * place
    return [speed, (u[0] - dry * direction - viscous * speed - load) / p.mass]


axis = sf.ContinuousModel(
    parameters={
        "mass": sf.Positive(50.0),
        "viscous": sf.Positive(100.0),
        "asymmetry": 0.0,  # a ball screw drags differently in each direction
        "coulomb": sf.Positive(10.0),
        "stribeck": 0.0,
        "tightening": 0.0,  # of the screw along its length, in N/m
        "offset": 0.0,
        "creeping": 0.0,  # of the offset, in N/s
        "spring": 0.0,
        "disturbance": sf.Positive(0.1),  # the force that the model misses, in N times root s
        "noise": sf.Fixed(5e-8 / np.sqrt(12)),  # the encoder counts steps of 50 nm
    },
    # The first samples give the start. Left free, it would absorb errors of the friction.
    initial=lambda p: sf.Normal([7.45e-6, 6.8e-3], 0.0),
    drift=drift,
    observation=lambda x, u, p, t: sf.Normal(x[0], p.noise),
    diffusion=lambda x, u, p, t: [0.0, p.disturbance / p.mass],
)


def main(folder):
    record = loadmat(Path(folder) / "DATA_EMPS.mat")
    data = sf.Data(record["qm"], record["gtau"] * record["vir"], dt=1e-3)
    train, test = data[: 3 * CYCLE], data[3 * CYCLE :]
    fit = sf.newton(axis, train, sf.EKF())
    print(fit.summary(), end="\n\n")
    start = sf.filter(fit.model, data[: 3 * CYCLE + 1], sf.EKF()).mean[-1]
    errors = test.y - sf.simulate(fit.model, test, x0=start).y
    rmse = np.sqrt(np.mean(errors**2))
    print(f"Simulation error on the fourth cycle: {1e3 * rmse:.2f} mm")
    return fit, rmse


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 2 else sys.exit(__doc__)
