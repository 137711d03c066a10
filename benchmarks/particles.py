"""Particle methods against particles, pypomp, cuthbert and plain JAX.

python -m benchmarks.particles PARTICLES_PYTHON JAX_PYTHON [--only filter] [--returns SvData.csv]

The two interpreters belong to the environments that particle_peers.py describes.
"""

import argparse
import json
import os
import subprocess
import warnings

import numpy as np

import statefit as sf
from benchmarks import particle_peers
from benchmarks.particle_peers import MODELS, grid_loglik, simulate
from benchmarks.timing import best_time, header, row

FILTERS = ("particles", "pypomp", "cuthbert", "scan")


def ours(name):
    work = MODELS[name]
    return sf.NonlinearModel(
        {"theta": np.array(work.true)},
        lambda p: sf.Normal(*work.init(np, p.theta)),
        lambda x, u, p, t: sf.Normal(*work.step(np, p.theta, x)),
        lambda x, u, p, t: sf.Normal(*work.observe(np, p.theta, x)),
    )


class Peers:
    def __init__(self, particles_python, jax_python):
        self.particles_python, self.jax_python = particles_python, jax_python

    def run(self, job, name, y, runs=2, **options):
        """The least warm time, and the results of all runs."""
        python = self.particles_python if job.startswith("particles") else self.jax_python
        request = json.dumps([job, name, y.tolist(), options, runs])
        command = [python, "-P", particle_peers.__file__]
        # BLAS threads only slow the peers' tiny matrices down; JAX's own threads stay on.
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(
            command, input=request, capture_output=True, text=True, check=True, env=env
        )
        return json.loads(done.stdout.splitlines()[-1])

    def fastest(self, libraries, job, name, y, **options):
        times = {one: self.run(f"{one}_{job}", name, y, **options)[0] for one in libraries}
        return min(times.items(), key=lambda item: item[1])


def filters(peers, name):
    model, y = ours(name), simulate(MODELS[name])
    for count in (1000, 10_000):
        method = sf.ParticleFilter(count, "bootstrap", resample_below=1.0)  # as the peers do
        time = best_time(lambda method=method: sf.loglik(model, y, method, 0), 0.5)
        theirs = peers.fastest(FILTERS, "filter", name, y, n=count, runs=3 if count < 5000 else 1)
        row(f"bootstrap filter, {name}, {count:,} particles", time, *theirs, 6)


def smoothers(peers, name):
    model, y, method = ours(name), simulate(MODELS[name]), sf.FFBSi(1000, 100, "bootstrap", 1.0)
    time = best_time(lambda: sf.smooth(model, y, method, 0), 0.5)
    theirs = peers.fastest(("particles", "cuthbert"), "smooth", name, y)
    row(f"filter and 100 paths, {name}", time, *theirs, 8)


def efficiency(peers, runs=30):
    """The variance of the log-likelihood times the time of one run, with 1,000 particles."""
    model, y, method = ours("ssm2"), simulate(MODELS["ssm2"]), sf.ParticleFilter()
    variance = np.var([sf.loglik(model, y, method, seed) for seed in range(100)], ddof=1)
    cost = variance * best_time(lambda: sf.loglik(model, y, method, 0), 0.5)

    def theirs(job, **options):
        time, results = peers.run(job, "ssm2", y, runs, **options)
        return time * np.var(results, ddof=1)

    costs = {one: theirs(f"{one}_filter") for one in FILTERS}
    row("variance x time, ssm2", cost, *min(costs.items(), key=lambda item: item[1]), 1000)
    guided = min(theirs("particles_filter", guided=True, ESSrmin=share) for share in (0.5, 1.0))
    row("variance x time, ssm2", cost, "particles, optimal proposal", guided, 5)


def volatility(peers, path):
    y = np.loadtxt(path, skiprows=1, encoding="utf-8-sig")
    y = y - y.mean()
    model = sf.NonlinearModel(
        {"mu": 0.0, "phi": sf.Bounded(0.8, -1, 1), "sigma": sf.Positive(0.5)},
        lambda p: sf.Normal(p.mu, p.sigma / np.sqrt(1 - p.phi**2)),
        lambda x, u, p, t: sf.Normal(p.mu + p.phi * (x - p.mu), p.sigma),
        lambda x, u, p, t: sf.Normal(0.0, np.exp(x / 2)),
    )
    time = best_time(lambda: sf.newton(model, y, progress=False), 1.0)
    their_time, their_fits = peers.run("pypomp_fit", "sv", y)
    row("fit of stochastic volatility", time, "pypomp", their_time, 5)
    fit = sf.newton(model, y, progress=False)
    mu, phi, sigma = fit.params.values()
    thetas = [(mu, np.arctanh(phi), np.log(sigma)), *their_fits]
    exact = [round(float(grid_loglik(MODELS["sv"], y, theta)), 3) for theta in thetas]
    print(f"\nExact log-likelihood at our fit: {exact[0]}; at pypomp's: {exact[1:]}")
    print(f"Standard errors: {fit.stderr}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("particles_python")
    parser.add_argument("jax_python")
    parser.add_argument("--only", default="", help="the jobs whose names contain this")
    parser.add_argument("--returns", default="../shared/data/SvData.csv")
    args = parser.parse_args()
    peers = Peers(args.particles_python, args.jax_python)
    jobs = {f"filter {name}": (filters, name) for name in MODELS}
    jobs |= {f"smooth {name}": (smoothers, name) for name in MODELS}
    jobs |= {"variance": (efficiency,), "fit": (volatility, args.returns)}
    warnings.simplefilter("ignore", sf.StatefitWarning)  # the bootstrap filter collapses on ssm2
    header()
    for name, (job, *arguments) in jobs.items():
        if args.only in name:
            job(peers, *arguments)


if __name__ == "__main__":
    main()
