import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import statefit as sf
from statefit.cli.options import READING, SEARCH, STRUCTURE
from statefit.cli.parser import parse
from statefit.cli.terminal import with_flags
from statefit.optimise.progress import Progress

RIG = "rig.csv --inputs heater,fan --outputs air,wall --time time"
TANK = """\
import inspect
import statefit as sf
from statefit.cli.options import SEARCH, STRUCTURE
from statefit.cli.parser import parse
print("loading")
model = sf.GreyBox(
    lambda p: dict(A=-p.a, B=p.b, C=p.c, Q=0.01, R=0.01, P0=1.0),
    {"a": sf.Positive(1.0), "b": 1.0, "c": sf.Fixed(1.0), "unused": 1.0},
    continuous=True,
)
curved = sf.NonlinearModel(
    {"a": 0.5, "b": 1.0},
    lambda p: sf.Normal(0.0, 1.0),
    lambda x, u, p, t: sf.Normal(p.a * x + p.b * u[0], 0.07),
    lambda x, u, p, t: sf.Normal(x, 0.1),
)
"""


def rig():
    return sf.read("rig.csv", "air,wall", "heater,fan", "time")


def test_identify_finds_the_example_and_scores_it_on_other_samples(run):
    truth = run("example rig.csv --json").json["poles"]
    found = run(f"identify {RIG} --save rig.fit --json").json
    assert (found["order"], found["fitted_on"]) == (4, "samples 1-1400 of 2000")
    ours, theirs = (np.sort([complex(**z) for z in poles]) for poles in (found["poles"], truth))
    assert_allclose(ours, theirs, atol=0.01)
    model = sf.load("rig.fit").model
    assert found["loglik"] == pytest.approx(sf.loglik(model, rig()[:1400]))
    for kind, steps in (("prediction", 1), ("simulation", None)):
        expected = sf.compare(model, rig()[1400:], steps).fit_percent
        assert_allclose(found["scores"][kind]["fit_percent"], expected)
    text = run(f"identify {RIG}").out
    for part in ("Order 4: the lowest BIC", "Pole", "Log-likelihood", "samples 1401-2000 of 2000"):
        assert part in text


@pytest.mark.parametrize(
    ("options", "samples", "fitted_on", "scored_on"),
    [
        ("--holdout 0", 2000, "all 2000 samples", "none were held back"),
        ("--holdout 50% --refit", 2000, "all 2000 samples", "by the model from samples 1-1000"),
        ("--validation rig.csv", 2000, "all 2000 samples", "rig.csv (2000 samples)"),
        ("rig.csv", 2800, "first 70% of each record", "last 30% of each record"),
    ],
)
def test_it_says_which_samples_were_fitted(run, options, samples, fitted_on, scored_on):
    found = run(f"identify {RIG} --order 4 {options} --save f --json").json
    assert len(sf.load("f").data) == samples
    assert fitted_on in found["fitted_on"]
    assert scored_on in found["scores"]["on"]


def test_every_option_of_read_and_identify_is_reachable(run, monkeypatch):
    for function, names in ((sf.read, READING), (sf.identify, STRUCTURE + SEARCH)):
        assert set(list(inspect.signature(function).parameters)[1:]) - {"executor"} == set(names)
        assert set(names) <= set(vars(parse(["identify", "rig.csv"])))
    options = "--order 2 --delays 1,0 --horizon 8,9 --no-offsets --no-feedthrough --stable --tol 1"
    run(f"identify {RIG} {options} --initial diffuse --save f")
    fit = sf.load("f")
    assert (fit.order, fit.delays, fit.horizon, fit.model.P0) == (2, (1, 0), (8, 9), "diffuse")
    assert not fit.model.y_offset.any()


@pytest.mark.parametrize(
    ("python", "shell"),
    [
        ("use fill='hold' or fill='linear'.", "use --fill hold or --fill linear."),
        ("as in delimiter=';' or missing='-inf'", "as in --delimiter ';' or --missing=-inf"),
        ("its delimiter=, or skip_rows=3", "its --delimiter, or --skip-rows 3"),
        ("stable=True, stable=False; raise max_iter.", "--stable, --no-stable; raise --max-iter."),
        ("36 runs of FixedLag(dt=2, stable=True)", None),
        ("the model's column 'dt=1' in a/skip_rows.csv", None),
        ("the model has dt=2 but the data have dt=1; use GreyBox(continuous=True)", None),
    ],
)
def test_options_are_worded_as_flags(python, shell):
    assert with_flags(python, vars(parse(["identify", "f"]))) == (shell or python)


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("identify absent.csv", 1, "absent.csv: it cannot be opened"),
        ("identify rig.csv --outputs heat", 1, "no column 'heat'; its columns are 1 'time'"),
        ("identify gap.csv --inputs u --outputs y", 1, "--fill hold or --fill linear"),
        ("identify gap.csv --inputs u --fill hold --order 4", 1, "--holdout 0"),
        ("identify rig.csv --output air", 2, "did you mean --outputs?"),
        ("identify rig.csv --order 0", 2, "at least 1"),
        ("identify rig.csv --holdout 30", 2, "0.3 or 30%"),
        (f"identify {RIG} --save ./rig.csv", 2, "is read by this command"),
        (f"identify {RIG} --report link", 2, "is read by this command"),
        (f"identify {RIG} --save gap.csv", 2, "may hold measurements"),
        (f"identify {RIG} --save a --mat a", 2, "two results"),
        (f"identify {RIG} --save no/a", 2, "does not exist"),
        ("identify rig.csv --inputs heater fan", 2, "--inputs heater,fan"),
        (f"identify {RIG} --tol nan", 1, "--tol must be"),
        ("example rig.xlsx", 2, "would be CSV"),
        ("example gap.csv", 2, "is not the example"),
        (f"fit absent.py {RIG}", 1, "no such file"),
        (f"fit broken.py {RIG}", 1, "broken.py, line 2: NameError"),
        (f"fit empty.py {RIG}", 1, "defines no model"),
        (f"fit rig.csv {RIG}", 1, "MODEL comes before the data"),
        ("estimate rig.csv", 2, "invalid choice"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_no_file(run, line, status, cause):
    Path("gap.csv").write_text("u,y\n" + "1,2\n,3\n2,1\n4,4\n" * 3)
    Path("broken.py").write_text("import statefit\nmodel = sf.GreyBox()\n")
    Path("empty.py").touch()
    os.link("rig.csv", "link")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in run(line, status=status).err
    assert cause in run(f"{line} --json", status=status).json["error"]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_scores_on_a_few_samples_come_with_a_warning(run):
    assert "flatter" in run(f"identify {RIG} --order 4 --holdout 0.004").err


def test_a_fit_that_did_not_converge_is_kept_and_says_so(run):
    text = run(f"identify {RIG} --order 6 --max-iter 1 --save f", status=3).out
    assert "Converged       NO" in text
    assert not sf.load("f").converged


def test_ctrl_c_prints_and_saves_the_best_model(run, monkeypatch):
    def step(self, status=""):
        raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "step", step)
    assert "Pole" in run(f"identify {RIG} --order 4 --save f", status=130).out
    assert sf.load("f").interrupted


def test_ctrl_c_at_the_start_of_a_refit_keeps_the_first_model(run, monkeypatch):
    def identify(data, original=sf.identify, **options):
        if len(data) == 2000:
            raise KeyboardInterrupt
        return original(data, **options)

    monkeypatch.setattr(sf, "identify", identify)
    assert "samples 1-1400" in run(f"identify {RIG} --order 4 --refit --save f", status=130).out
    assert len(sf.load("f").data) == 1400


def test_a_saved_fit_is_continued_as_it_began(run):
    run(f"identify {RIG} --order 4 --no-feedthrough --max-iter 0 --save f", status=3)
    assert not np.any(run("fit f rig.csv --json").json["model"]["D"])


def test_fit_takes_the_model_from_a_python_file(run):
    Path("tank.py").write_text(TANK)
    scope = {}
    exec(TANK.replace("print", "str"), scope)
    u = np.random.default_rng(0).standard_normal(300)
    y = sf.simulate(scope["model"].with_params(a=0.4, b=2.0), u, dt=0.5, rng=0).y[:, 0]
    pd.DataFrame({"t": np.arange(300) / 2, "pump": u, "level": y}).to_csv("run.csv", index=False)
    columns = "run.csv --inputs pump --time t"
    found = run(f"fit tank.py {columns} --set unused=3 --save f --mat m.mat --json").json
    assert found["params"] == pytest.approx({"a": 0.4, "b": 2, "c": 1, "unused": 3}, abs=0.03)
    assert found["stderr"]["unused"] is None
    assert "pass that model as --model" in run("compare f run.csv", status=1).err
    again = run("compare f run.csv --model tank.py --json").json
    assert again["scores"]["simulation"] == found["scores"]["simulation"]
    from_matlab = run(f"compare m.mat {columns} --json").json["scores"]["simulation"]
    assert_allclose(from_matlab["rmse"], found["scores"]["simulation"]["rmse"])
    curved = run(f"fit tank.py:curved {columns} --method ukf --starts 2 --workers 2 --json").json
    assert curved["notes"] == ["2 of 2 starts reached the highest likelihood"]
    assert "UKF" in curved["estimator"]
    assert curved["params"]["a"] == pytest.approx(np.exp(-0.2), abs=0.02)
    assert (
        "--lag does not apply" in run(f"fit tank.py {columns} --method ekf --lag 3", status=2).err
    )


def test_an_absent_extra_is_named_before_the_fit(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    found = run(f"report {RIG}", status=1)
    assert (found.out, "[plot]" in found.err) == ("", True)


@pytest.mark.parametrize(
    ("code", "unused"),
    [
        ("import statefit", "numpy"),
        ("from statefit.cli.parser import parse; parse(['identify', 'f'])", "numpy"),
        (
            f"from statefit.cli.main import main; assert not main('identify {RIG}'.split())",
            "pandas",
        ),
    ],
)
def test_only_what_is_needed_is_imported(run, code, unused):
    source = Path(sf.__file__).parents[1]
    listing = subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"],
        env=os.environ | {"PYTHONPATH": str(source)},
        capture_output=True,
        text=True,
        check=True,
    )
    heavy = {"matplotlib", "control", "casadi", "dask", "distributed", "scipy.signal", unused}
    assert not heavy & set(listing.stdout.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--drifts", {"drifts": True}),
        ("--drifts 1 --feedback", {"drifts": 1, "feedback": True}),
        ("--season 12 --no-drifts", {"season": 12, "drifts": False}),
        ("--initial estimated --no-outliers", {"initial": "estimated", "outliers": False}),
    ],
)
def test_the_decisions_of_identify_can_be_overruled(run, flags, keywords):
    found = run(f"identify {flags} {RIG} --order 4 --holdout 0 --json").json
    fit = sf.identify(sf.read("rig.csv", "air,wall", "heater,fan", "time"), 4, **keywords)
    assert (found["n_params"], found["drifts"]) == (fit.n_params, fit.drifts)
    assert found["loglik"] == pytest.approx(fit.loglik)


def test_every_option_of_identify_is_a_flag():
    keywords = set(inspect.signature(sf.identify).parameters) - {"data", "executor"}
    assert keywords <= set(vars(parse(["identify", "rig.csv"]))) & {*STRUCTURE, *SEARCH}


def test_a_forecast_includes_the_uncertainty_of_a_saved_fit(run):
    np.savetxt("short.txt", np.random.default_rng(0).normal(size=40).cumsum())
    run("identify short.txt --order 1 --holdout 0 --save fit")
    fit = sf.load("fit")
    std = run("forecast fit short.txt --steps 9 --json").json["columns"]["y1_std"]
    np.testing.assert_allclose(std, sf.forecast(fit, fit.data, 9, rng=0).std[:, 0])
    assert std[-1] > 1.01 * sf.forecast(fit.model, fit.data, 9).std[-1, 0]
