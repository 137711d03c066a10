"""Whole fits with standard errors, against statsmodels and R's `arima`, by CPU time.

    python -m benchmarks.time_series [--passengers FILE] [--rscript PATH] [--only WORD]

Each side builds its model from the same series and finds its own starting values. The file holds
Box and Jenkins' airline passengers under a header; without it that series is simulated.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import statsmodels.api as sm
from scipy.signal import lfilter

import statefit as sf
from statefit.components import ARIMA, Noise, Seasonal, Trend

R_ARIMA = """
y <- scan(commandArgs(TRUE)[1], quiet = TRUE)
job <- function() arima(y, c(2, 0, 1), include.mean = FALSE)
fit <- job()
cat(min(replicate(5, sum(system.time(for (i in 1:20) job())[1:2]) / 20)), fit$loglik)
"""


def least_time(job, budget=1.0):
    """The least CPU time of one call, after a first that may compile; and its result."""
    times = []
    while not times or (sum(times) < budget and len(times) < 50):
        start = time.process_time()
        result = job()
        times.append(time.process_time() - start)
    return min(times), result


def structural_series(n, rng):
    noise = rng.standard_normal
    level = np.cumsum(np.cumsum(0.05 * noise(n)) + 0.5 * noise(n))
    pattern = 3 * np.sin(np.arange(n) * np.pi / 6)
    return level + pattern + lfilter([0.3], np.ones(12), noise(n)) + noise(n)


def by_statsmodels(build):
    def job():
        model = build()  # `fit` alone would also run the smoother
        result = model.filter(model.fit(disp=False, return_params=True), cov_type="opg")
        return result.bse, result.llf

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seconds, (_, loglik) = least_time(job)
    return "statsmodels", seconds, loglik


def by_r(rscript, y):
    with tempfile.TemporaryDirectory() as folder:
        script, series = Path(folder, "arima.R"), Path(folder, "y.txt")
        script.write_text(R_ARIMA)
        np.savetxt(series, y)
        found = subprocess.run([rscript, script, series], capture_output=True, check=True)
    return "R", *map(float, found.stdout.split())


def cases(passengers, rscript):
    rng = np.random.default_rng(1)
    series = {f"trend and season, {n}": (structural_series(n, rng), 12) for n in (200, 5000)}
    series["weekly CO2"] = sm.datasets.co2.load_pandas().data["co2"].to_numpy(), 52
    for name, (y, period) in series.items():
        options = {"seasonal": period, "use_exact_diffuse": True}

        def theirs(y=y, options=options):
            return by_statsmodels(lambda: sm.tsa.UnobservedComponents(y, "lltrend", **options))

        yield name, y, lambda period=period: Trend() + Seasonal(period) + Noise(), theirs
    air = np.log(np.loadtxt(passengers, skiprows=1)) if passengers else structural_series(144, rng)
    orders = {"order": (0, 1, 1), "seasonal_order": (0, 1, 1, 12), "use_exact_diffuse": True}
    yield (
        "airline",
        air,
        lambda: ARIMA((0, 1, 1), (0, 1, 1, 12)),
        lambda: by_statsmodels(lambda: sm.tsa.SARIMAX(air, **orders)),
    )
    for n in (200, 5000) if rscript else ():
        y = lfilter([1, 0.4], [1, -1.2, 0.5], rng.standard_normal(n + 200))[200:]
        yield (
            f"ARMA(2,1), {n}",
            y,
            lambda: ARIMA((2, 0, 1), mean=False),
            lambda y=y: by_r(rscript, y),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passengers")
    parser.add_argument("--rscript", default=shutil.which("Rscript"))
    parser.add_argument("--only", nargs="*", default=[""])
    args = parser.parse_args()
    warnings.simplefilter("ignore", sf.StatefitWarning)
    for name, y, model, theirs in cases(args.passengers, args.rscript):
        if any(word in name for word in args.only):
            sf.newton(model(), y)
            ours, fit = least_time(lambda y=y, model=model: sf.newton(model(), y))
            peer, seconds, loglik = theirs()
            print(
                f"{name:<24}{1e3 * ours:9.1f} ms  {peer:<12}{1e3 * seconds:9.1f} ms"
                f"{seconds / ours:7.1f}x  log-likelihoods {fit.loglik:.3f}, {loglik:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
