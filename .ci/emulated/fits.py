"""Run the main job and a fit of each kind. Record the results in a file, or compare with it."""

import json
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from released.problems import PROBLEMS, outcome, plant

import statefit as sf

EXAMPLE = "example rig.csv"
IDENTIFY = "identify rig.csv --inputs heater,fan --outputs air,wall --time time --save rig.fit"


def main_job():
    """The README's commands, in a folder whose name no one code page holds."""
    with tempfile.TemporaryDirectory(" Prüfstand 試験") as folder:
        for command in (EXAMPLE, IDENTIFY):
            words = [sys.executable, "-m", "statefit", *command.split()]
            subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return sf.load(Path(folder, "rig.fit"))


# With how many standard errors each may differ. Rounding can make a search stop a step sooner,
# and can send particles down other paths.
FITS = {
    "identify": (lambda: sf.identify(plant(1000)), 0.02),
    "grey box": (PROBLEMS["greybox-continuous"].fit, 0.02),
    "EKF": (PROBLEMS["ekf"].fit, 0.02),
    "particles": (PROBLEMS["particles"].fit, 0.35),
    "command line": (main_job, 0.02),
}


def compare(native):
    print(platform.system(), platform.machine())
    agree = True
    for name, (fit, tolerance) in FITS.items():
        here, there = outcome(fit()), native[name]
        shift = np.max(np.abs(np.subtract(here["estimate"], there["estimate"])) / there["stderr"])
        ratio = np.max(np.abs(np.divide(here["stderr"], there["stderr"]) - 1))
        good = bool(shift < tolerance and ratio < tolerance)
        agree &= good
        print(
            f"{name:13} {'agrees' if good else 'DIFFERS'}: estimates by {shift:.1e} standard",
            f"errors, errors by {ratio:.1e}, log-likelihood by",
            f"{abs(here['loglik'] - there['loglik']):.1e}",
            flush=True,
        )
    return agree


if __name__ == "__main__":
    file = Path(sys.argv[1])
    if sys.argv[2:] == ["--record"]:
        file.write_text(
            json.dumps({name: outcome(fit()) for name, (fit, _) in FITS.items()}), "utf-8"
        )
    else:
        sys.exit(not compare(json.loads(file.read_text("utf-8"))))
