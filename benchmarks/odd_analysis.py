"""Data, files, analysis, exports, plots and commands at awkward sizes, each beside a peer or floor.

    python -m benchmarks.odd_analysis [TOPIC...] [CASE...]

Where no peer does a job, it stands beside the least work that the job needs, marked "floor". Slow
jobs are timed once, so a first run after installing includes some compiling.
"""

import contextlib
import dataclasses
import gc
import io
import os
import sys
import tempfile
import warnings
from functools import cached_property, partial
from pathlib import Path

import casadi
import control
import numpy as np
import pandas as pd
import scipy.io
import scipy.signal
import scipy.stats
from matplotlib.figure import Figure
from statsmodels.stats.diagnostic import acorr_ljungbox

import statefit as sf
from benchmarks import greybox, peers, timing
from benchmarks.workloads import random_system, record
from statefit.cli.main import main as command

PEER_SAMPLES = 10_000
"""Peers that loop over samples get at most this many, and their time is scaled up to the whole."""


@dataclasses.dataclass
class Case:
    states: int
    inputs: int
    outputs: int
    samples: int
    records: int = 1
    missing: float = 0.0
    radii: tuple = (0.5, 0.97)

    @cached_property
    def model(self):
        rng = np.random.default_rng(0)
        return random_system(rng, self.states, self.inputs, self.outputs, self.radii)

    @cached_property
    def data(self):
        rng = np.random.default_rng(1)
        parts = [record(self.model, self.samples, rng, self.missing) for _ in range(self.records)]
        return sf.Data([d.y for d in parts], [d.u for d in parts]) if parts[1:] else parts[0]

    @cached_property
    def arrays(self):
        """Of each record, the outputs beside the inputs."""
        return [np.hstack([one.y, one.u]) for one in self.data.records]

    @cached_property
    def fit(self):
        if self.outputs > 50:
            return sf.identify(self.data, self.states, progress=False)
        return sf.newton(self.model, self.data, max_iter=4, local=True, progress=False)

    def new_fit(self):
        """Without the covariance that earlier calls have left with the fit."""
        return dataclasses.replace(self.fit)

    def peer_time(self, job):
        """Of `job(y, u)` on every record."""
        count, some = min(self.samples, PEER_SAMPLES // -(-self.outputs // 5)), self.arrays[:20]
        once = best(lambda: [job(*np.hsplit(one[:count], [self.outputs])) for one in some])
        return once * len(self.data) / (count * len(some))

    def statsmodels_time(self):
        """Of one pass of its filter."""
        model, P0 = self.model.fields(), np.eye(self.states)
        return self.peer_time(partial(peers.loglik_statsmodels, model=model, P0=P0))


CASES = {
    "tiny": Case(1, 1, 1, 101),
    "odd": Case(7, 3, 5, 7919),
    "50-states": Case(50, 2, 3, 10_007),
    "200-outputs": Case(3, 1, 200, 2003),
    "million": Case(3, 1, 2, 1_000_003),
    "gaps": Case(4, 2, 3, 10_007, missing=0.6),
    "3001-records": Case(3, 1, 2, 37, records=3001),
    "slow-poles": Case(2, 1, 1, 50_021, radii=(0.999, 0.999)),
}


def best(job):
    first = timing.best_time(job, 0, warm=False)
    return first if first > 0.4 else min(first, timing.best_time(job, 0.02, warm=False))


def each(job, items, *arguments, **options):
    return lambda: [job(item, *arguments, **options) for item in items]


def preparing(case):
    data, filled = case.data, list(map(np.nan_to_num, case.arrays))
    kinds = {
        "float64": case.arrays,
        "float32": [one.astype(np.float32) for one in case.arrays],
        "integers": [(100 * one).astype(np.int16) for one in filled],
        "strided": [np.asfortranarray(one)[::-1] for one in case.arrays],
    }
    for kind, arrays in kinds.items():
        copied = each(lambda one: np.isinf(np.array(one, float, order="C")).any(), arrays)
        yield f"Data, {kind}", partial(sf.Data, arrays), "floor: copy and check", copied
    cut, frames = case.samples // 2, map(pd.DataFrame, case.arrays)
    halves = each(lambda frame: (frame.iloc[:cut], frame.iloc[cut:]), list(frames))
    yield "split", partial(sf.split, data), "pandas", halves
    yield "detrend", partial(sf.detrend, data), "SciPy", each(scipy.signal.detrend, filled, 0)
    thinned = each(scipy.signal.decimate, filled, 7, ftype="fir", axis=0)
    yield "decimate", partial(sf.decimate, data, 7), "SciPy", thinned
    holed = [np.where(np.arange(len(one))[:, None] % 3 == 1, np.nan, one) for one in filled]
    for method, theirs in (("hold", pd.DataFrame.ffill), ("linear", pd.DataFrame.interpolate)):
        peer = each(lambda one, fill: fill(pd.DataFrame(one)).to_numpy(), holed, theirs)
        yield f"fill_inputs, {method}", partial(sf.fill_inputs, holed, method), "pandas", peer


def synced(path, write, *arguments):
    with open(path, "wb") as file:
        write(file, *arguments)
        os.fsync(file.fileno())


def files(case):
    signals = (part for one in case.data.records for part in (one.y, one.u))
    savez = partial(synced, "peer.npz", np.savez, *signals, *case.fit.model.innovations_form())
    yield "save", partial(sf.save, case.fit, "case.fit"), "floor: savez", savez
    yield "load", partial(sf.load, "case.fit"), "floor: load", lambda: dict(np.load("peer.npz"))
    if case.records > 1:
        return
    frame = pd.DataFrame(case.arrays[0].round(6)).add_prefix("c")
    formats = {
        "csv": (partial(frame.to_csv, index=False), pd.read_csv),
        "parquet": (frame.to_parquet, pd.read_parquet),
        "npy": (lambda path: np.save(path, case.arrays[0]), np.load),
        "mat": (lambda path: scipy.io.savemat(path, {"y": frame}), scipy.io.loadmat),
    }
    if frame.size < 100_000:
        workbook = partial(pd.read_excel, engine="calamine")
        formats["xlsx"] = partial(frame.to_excel, index=False), workbook
    for ending, (write, read) in formats.items():
        write(path := f"case.{ending}")
        peer = "floor: the bytes" if ending in ("npy", "mat") else "pandas"
        ours = partial(sf.read, path, f"1-{frame.shape[1]}")
        yield f"read .{ending}", ours, peer, partial(read, path)


def scores(case):
    model, data, fit = case.model, case.data, case.fit
    simulation = case.peer_time(lambda y, u: scipy.signal.dlsim(sf.to_scipy(model), u))
    prediction = case.statsmodels_time()
    yield "compare", partial(sf.compare, model, data), "SciPy", simulation
    yield "compare, 1 step", partial(sf.compare, model, data, 1), "statsmodels", prediction
    series = np.random.default_rng(0).normal(size=min(len(data), 5000))
    tests = prediction + case.outputs * best(partial(acorr_ljungbox, series, 20))
    yield "validate", partial(sf.validate, model, data), "statsmodels, own past only", tests
    ranking = partial(sf.compare_fits, [fit], data[1:])
    yield "compare_fits", ranking, "SciPy and statsmodels", simulation + tests
    # Statsmodels' cheapest covariance takes one pass for each parameter.
    passes = "statsmodels, once per parameter", fit.n_params * prediction
    yield "covariance", lambda: sf.gain(case.new_fit()), *passes
    if case.outputs < 50:
        yield "validate, allowing for the fit", partial(sf.validate, fit), *passes


def dynamics(case):
    model, fit, system = case.model, case.fit, sf.to_control(case.model)
    times, angles = np.arange(200), np.geomspace(1e-3, 3, 400)
    jobs = {
        "poles": ((), control.poles),
        "modes": ((), partial(control.damp, doprint=False)),
        "gain": ((), control.dcgain),
        "step_response": ((200,), partial(control.step_response, timepts=times)),
        "impulse_response": ((200,), partial(control.impulse_response, timepts=times)),
        "frequency_response": ((angles / 2 / np.pi,), lambda g: g.frequency_response(angles)),
    }
    entries = case.states * (case.inputs + case.outputs) + case.inputs * case.outputs
    sf.gain(fit)
    for name, (arguments, peer) in jobs.items():
        ours, theirs = getattr(sf, name), best(partial(peer, system))
        yield f"{name} of a model", partial(ours, model, *arguments), "control", theirs
        differenced = "control, once per parameter", entries * theirs
        yield f"{name} of a fit", partial(ours, fit, *arguments), *differenced
    if case.inputs == case.outputs:
        yield "zeros", partial(sf.zeros, model), "control", system.zeros

    def late(model):
        return model.impulse_response(50)[-1, 0]

    calls = 2 * (entries + case.states * case.outputs) * best(partial(late, model))
    yield "derived", partial(sf.derived, fit, late), "floor: the function's calls", calls
    if case.samples > 1000 and not case.missing:
        one = partial(sf.subspace, case.data, 20, stable=False)
        yield "stabilisation", partial(sf.stabilisation, case.data, 20), "floor: one fit", one


def exports(case):
    model = case.model
    A, B, C, D = four = model.A, model.B, model.C, model.D
    theirs, other = partial(control.ss, *four, 1), partial(scipy.signal.dlti, *four)
    yield "to_control", partial(sf.to_control, model), "floor: ss", theirs
    yield "to_scipy", partial(sf.to_scipy, model), "floor: dlti", other
    built = "floor: LinearModel", partial(sf.LinearModel, *four)
    yield "from_control", partial(sf.from_control, theirs()), *built
    yield "from_scipy", partial(sf.from_scipy, other()), *built
    matrices = {name: getattr(model, name) for name in [*"ABCDQRSK", "innovation_cov"]}
    saved = partial(synced, "peer.mat", scipy.io.savemat, matrices)
    yield "to_mat", partial(sf.to_mat, model, "model.mat"), "floor: savemat", saved
    loaded = partial(scipy.io.loadmat, "model.mat")
    yield "from_mat", partial(sf.from_mat, "model.mat"), "floor: loadmat", loaded

    def by_hand():
        x, u = casadi.SX.sym("x", case.states), casadi.SX.sym("u", case.inputs)
        return casadi.Function("step", [x, u], [A @ x + B @ u, C @ x + D @ u])

    yield "to_casadi", partial(sf.to_casadi, model), "floor: CasADi", by_hand


def drawn(figure):
    figure.savefig(io.BytesIO(), format="svg")
    return figure


def plain_plot(panels, values):
    figure = Figure((9.5, 1.1 + 0.75 * panels), layout="constrained")
    for ax in figure.subplots(-(-panels // 2), min(panels, 2), squeeze=False).flat:
        ax.plot(values)
    drawn(figure)


def plot_row(name, values, *arguments, **options):
    """Beside plain Matplotlib with as many panels, and a line of these values in each."""
    plot = partial(getattr(sf.plot, name), *arguments, **options, figure=Figure)
    peer = partial(plain_plot, len(plot().axes), values)
    return f"plot.{name}", lambda: drawn(plot()), "Matplotlib", peer


def plots(case):
    fit, signal = case.fit, np.concatenate(case.arrays)[:, 0]
    yield plot_row("data", signal, case.data)
    for name in ("compare", "residuals", "states"):
        yield plot_row(name, signal, fit)
    for name in ("bode", "step", "impulse", "poles", "convergence"):
        yield plot_row(name, signal[:200], fit)
    yield plot_row("forecast", signal[:200], fit, u=np.zeros((20, case.inputs)))
    yield plot_row("order", signal[:200], sf.subspace(case.data, case.states))
    yield plot_row("stabilisation", signal[:200], case.data, 8)


def report(case):
    """Its floor is plain Matplotlib with about as many panels."""
    p, m = case.outputs, case.inputs
    panels = 5 * min(p, 24) + 2 * min(p + m, 25) + min(p * m, 60) + 2 * min(p * m, 24) + 3
    floor = panels / 20 * best(partial(plain_plot, 20, case.arrays[0][:2000, 0]))
    fit = case.new_fit()
    yield "write_report", partial(sf.write_report, fit, "case.html"), "floor: its panels", floor


def run(words):
    with contextlib.redirect_stdout(io.StringIO()):
        assert command(words.split()) in (0, 3)


def commands(case):
    """In this process, beside pandas reading the same file and writing the same table."""
    frame = pd.DataFrame(case.arrays[0].round(6)).add_prefix("c")
    frame.to_csv("case.csv", index=False)
    frame[:50].to_csv("plan.csv", index=False)
    sf.save(case.fit, "case.fit", data=False)
    columns = f"case.csv --outputs 1-{case.outputs} --inputs {case.outputs + 1}-{frame.shape[1]}"
    reading = best(partial(pd.read_csv, "case.csv"))
    for name in ("compare", "simulate", "smooth", "forecast"):
        future = "--future plan.csv" * (name == "forecast")
        ours = best(partial(run, f"{name} case.fit {columns} {future} -o out.csv"))
        table = pd.read_csv("out.csv", nrows=10 * PEER_SAMPLES // frame.shape[1] // 3)
        share = 1 if future else case.samples / len(table)
        theirs = reading + share * best(partial(table.to_csv, "peer.csv"))
        yield f"statefit {name}", ours, "pandas, the files alone", theirs
    ours = partial(run, f"identify {columns} --order {case.states} --holdout 0")
    floor = reading + best(lambda: sf.identify(sf.Data(case.data.y, case.data.u), case.states))
    yield "statefit identify", ours, "floor: pandas and identify", floor


MODEL_FILE = """
import statefit as sf
model = sf.GreyBox(lambda p: dict(A=p.a, B=1, C=1, Q=p.q, R=0.1), {"a": 0.5, "q": sf.Positive(1)})
"""


def parameters(case):
    """A model of five named parameters, on a record of the case's length."""
    function, true, _, _ = greybox.workloads()[0]
    model = sf.GreyBox(lambda p: function(p) | {"P0": 1.0}, greybox.declared(true))
    data = sf.simulate(model, np.random.default_rng(0).normal(size=case.samples), rng=0).data
    fit, held = (sf.newton(one, data) for one in (model, model.with_params(a2=sf.Fixed(-0.5))))
    peer = greybox.Peer(function, true, np.array(data.y), np.array(data.u))
    result, one = peer.fit(disp=False), best(partial(peer.fit, disp=False, cov_type="none"))
    yield "confint", partial(sf.confint, fit), "statsmodels", result.conf_int
    linear = partial(result.t_test, [1, 0, 1, 0, 0])
    yield "derived", partial(sf.derived, fit, lambda p: p.a1 + p.b), "statsmodels", linear
    tail = partial(scipy.stats.chi2.sf, 1.0, 1)
    yield "likelihood_ratio", partial(sf.likelihood_ratio, held, fit), "floor: chi2.sf", tail
    curve = sf.profile(fit, "q")
    refits = len(curve.values) - 1
    yield "profile", partial(sf.profile, fit, "q"), f"{refits} statsmodels fits", refits * one
    yield plot_row("profile", curve.loglik, curve)
    for name, arguments in (("bootstrap", [fit]), ("study", [model, data])):
        ours = partial(getattr(sf, name), *arguments, runs=10, rng=0)
        yield name, ours, "10 statsmodels fits", 10 * one
    Path("model.py").write_text(MODEL_FILE)
    np.savetxt("run.txt", np.hstack([data.y, data.u]))
    fitting = partial(run, "fit model.py run.txt --outputs 1 --inputs 2 --save run.fit")
    yield "statefit fit", fitting, "a statsmodels fit", one
    written = partial(sf.write_report, fit, "run.html")
    reporting = partial(run, "report run.fit --model model.py -o run.html")
    yield "statefit report", reporting, "floor: write_report", written
    run("example rig.csv")
    table = partial(pd.read_csv("rig.csv").to_csv, "peer.csv")
    yield "statefit example", partial(run, "example rig.csv"), "pandas, the file alone", table


TOPICS = {
    preparing: [name for name in CASES if name != "50-states"],
    files: ["tiny", "odd", "200-outputs", "million", "gaps", "3001-records"],
    scores: list(CASES),
    dynamics: ["tiny", "odd", "50-states", "200-outputs", "slow-poles"],
    exports: ["tiny", "50-states", "200-outputs"],
    plots: ["tiny", "million"],
    report: ["odd", "200-outputs"],
    commands: ["tiny", "200-outputs", "million"],
    parameters: ["tiny", "odd"],
}
"""With the cases that each runs unless others are named."""


def main(words):
    topics = [topic for topic in TOPICS if topic.__name__ in words] or TOPICS
    timing.header()
    for topic in topics:
        for name in [word for word in words if word in CASES] or TOPICS[topic]:
            for job, *sides in topic(CASES[name]):
                ours, peer, theirs = (best(side) if callable(side) else side for side in sides)
                timing.row(f"{job}: {name}", ours, peer, theirs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.freeze()  # Collections over all that the peers import would land in the timings.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(sys.argv[1:])
