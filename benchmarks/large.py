"""A record larger than memory, growth with the number of samples, and a study on two workers."""

import argparse
import resource
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import statefit as sf
from benchmarks.timing import best_time, shown
from benchmarks.workloads import record, workload
from statefit.states.kalman.predictor.long_records import condensed


def own_memory():
    """Bytes that the process holds itself, without the file's cached pages. Linux only."""
    line = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if "RssAnon" in line
    )
    return 1024 * int(line.split()[1])


def with_peak_memory(job):
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            peak[0] = max(peak[0], own_memory())

    watcher = threading.Thread(target=watch)
    watcher.start()
    began = time.perf_counter()
    result = job()
    seconds = time.perf_counter() - began
    done.set()
    watcher.join()
    return result, seconds, peak[0]


def write(path, system, samples):
    file, rng = np.lib.format.open_memmap(path, "w+", float, (samples, 6)), np.random.default_rng(0)
    x0, size = np.zeros(system.order), 250_000
    for start in range(0, samples, size):
        run = sf.simulate(system, rng.standard_normal((size + 1, 3)), x0=x0, rng=rng)
        file[start : start + size], x0 = np.hstack([run.y, run.data.u])[:-1], run.x[-1]
    file.flush()


def disk(samples=50_000_000):
    system, small = workload("M")
    sf.identify(small, 8)
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder) / "record.npy", system, samples)
        data = sf.read(path, outputs="1-3", inputs="4-6")
        one_pass = best_time(lambda: condensed(data[:]), 0, warm=False)
        fit, seconds, peak = with_peak_memory(lambda: sf.identify(data, 8, progress=False))
        print(
            f"identify on {samples:,} samples from disk: {shown(seconds)},"
            f" {seconds / one_pass:.2f} times"
            f" the lag-product pass ({shown(one_pass)}); {peak / 1e6:.0f} MB; converged"
            f" {fit.converged}"
        )
        part, frequencies = data[:1_000_000], np.linspace(0, 0.5, 200)
        fits = [sf.identify(d, 8) for d in (part, sf.Data(np.array(part.y), np.array(part.u)))]
        responses = [fit.model.frequency_response(frequencies) for fit in fits]
        print(
            "from disk against in memory, 1,000,000 samples:"
            f" {abs(np.subtract(*responses)).max():.1e}"
        )


def growth():
    system, rng = workload("M")[0], np.random.default_rng(1)
    jobs = {
        "subspace": lambda data: sf.subspace(data, 8),
        "identify": lambda data: sf.identify(data, 8, progress=False),
        "em": lambda data: sf.em(system, data, progress=False),
        "newton": lambda data: sf.newton(system, data, progress=False),
    }
    sizes = (5_000, 50_000, 500_000, 5_000_000)
    records = [record(system, size, rng) for size in sizes]
    print("Time for ten times the samples, from " + ", ".join(f"{size:,}" for size in sizes[:-1]))
    for name, job in jobs.items():
        times = np.array([best_time(lambda job=job, data=data: job(data[:])) for data in records])
        print(f"{name:10}", *(f"{ratio:5.1f}" for ratio in times[1:] / times[:-1]))


def workers(runs=400):
    from distributed import Client, LocalCluster

    system, data = workload("M")
    seconds = []
    for count in (1, 2):
        options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with LocalCluster(n_workers=count, **options) as cluster, Client(cluster) as client:

            def study(runs=runs, client=client):
                how = {"runs": runs, "rng": 0, "executor": client.get_executor(), "progress": False}
                return sf.study(
                    system, data.u, lambda d: sf.identify(d, 8), lambda m: abs(m.poles[0]), **how
                )

            study(16)
            seconds.append(best_time(study, 0, warm=False))
    print(
        f"{runs} fits: {shown(seconds[0])} on one worker, {shown(seconds[1])} on two:"
        f" {seconds[0] / seconds[1]:.2f}x"
    )


def memory():
    """Run alone: the peak is that of the whole process."""
    sf.identify(workload("L")[1], 20)
    print(
        "identify on L, whole process:"
        f" {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB"
    )


def main():
    jobs = {job.__name__: job for job in (memory, disk, growth, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    for name in parser.parse_args().jobs:
        jobs[name]()


if __name__ == "__main__":
    main()
