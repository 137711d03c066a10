"""Write the reference files of this folder. Run it with a checkout of release 0.1.0:

PYTHONPATH=RELEASE/src:tests python -m released.record RELEASE

With `--times` in place of the folder, it compares today's processor times with the recorded ones.
"""

import json
import re
import sys
import time
import warnings
from pathlib import Path

from released import saved_fits
from released.problems import PROBLEMS, outcome

import statefit as sf

HERE = Path(__file__).parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def seconds(problem):
    """The best of three."""
    times = []
    for _ in range(3):
        start = time.process_time()
        problem.fit()
        times.append(time.process_time() - start)
    return round(min(times), 4)


def record_results():
    lines = [
        f"{json.dumps(name)}: {json.dumps(outcome(p.fit()) | {'seconds': seconds(p)})}"
        for name, p in PROBLEMS.items()
    ]
    (HERE / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def record_saved_fits():
    for file, model in saved_fits.MODELS.items():
        path, contents = HERE / "saved" / f"{file}.fit", saved_fits.contents(file)
        sf.save(contents, path)
        sf.save(contents, path, about=saved_fits.facts(sf.load(path, model())))


def record_manual(release):
    for page in [release / "README.md", *release.glob("docs/*.md")]:
        if blocks := BLOCK.findall(page.read_text("utf-8")):
            (HERE / "manual" / f"{page.stem}.txt").write_text("\n".join(blocks), "utf-8")


def compare_times():
    for name, recorded in json.loads((HERE / "results.json").read_text("utf-8")).items():
        now = seconds(PROBLEMS[name])
        print(f"{name:22} {now:8.4f} s  {now / recorded['seconds']:5.2f} times the recorded")


if __name__ == "__main__":
    warnings.simplefilter("ignore", sf.StatefitWarning)
    if sys.argv[1] == "--times":
        compare_times()
    else:
        record_manual(Path(sys.argv[1]))
        record_results()
        record_saved_fits()
