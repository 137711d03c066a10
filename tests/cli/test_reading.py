from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import statefit as sf

LOGS = Path(__file__).parents[3] / "shared" / "faults" / "files"
CYCLER = "--inputs Current --outputs Voltage --time Time"
LONG = "--names entity_id --values state --inputs sensor.heat --outputs sensor.temp"


@pytest.mark.skipif(not LOGS.is_dir(), reason="the instrument logs are not at hand")
@pytest.mark.parametrize(
    ("name", "options", "dt"),
    [
        ("logger_event_rows.csv", "--outputs Temp --time 2", 3600),
        ("cycler_step_rows.csv", CYCLER, 5),
        ("cycler_step_rows.csv", f"{CYCLER} --dt 5", 5),
        ("one_late_sample.csv", "--inputs u --time t", 0.01),
        ("one_late_sample.csv", "--inputs u --time t --dt 0.01", 0.01),
        ("long_format.csv", LONG, 3600),
        ("subjects.csv", "--inputs amt --time time --by id", 1),
        ("no_x_column.lvm", "--inputs drive", 0.002),
        ("scope_start_increment.csv", "--inputs CH1 --outputs CH2", 1e-6),
        ("serial_with_message.log", "--inputs u --time ms", 100),
        ("units_in_cells.txt", "--inputs 4 --time 1,2", 3600),
        ("table.dat.gz", "--inputs 2 --time 1", 1),
        ("old_iddata.mat", "", 0.1),
        ("years_across.csv", "--names Country --inputs Ceeland --outputs Aland", 1),
    ],
)
def test_instrument_logs_are_fitted_by_one_command(run, name, options, dt):
    run(f"identify --order 1 --holdout 0 --save f {options}", str(LOGS / name))
    fit = sf.load("f")
    assert fit.data.dt == dt and len(fit.data) == 80 - name.startswith("cycler")
    if fit.data.n_inputs:
        assert fit.model.A.item() == pytest.approx(0.9, abs=0.002)
        assert sf.gain(fit).value.item() == pytest.approx(1, abs=0.01)


def test_a_fit_remembers_the_layout_and_units_of_its_table(run):
    rig = pd.read_csv("rig.csv")[["time", "heater", "air"]][:400]
    rig.to_csv("wide.csv", index=False)
    rig.assign(run=np.arange(400) // 200).melt(["run", "time"]).to_csv("long.csv", index=False)
    roles = "long.csv --inputs heater --outputs air --time time --order 2"
    assert "--names variable and --values value" in run(f"identify {roles}", status=1).err
    layout = "--names variable --values value --by run --units air=K --time-unit min"
    run(f"identify {roles} {layout} --save f")
    data = sf.load("f").data
    assert (len(data.records), data.units, data.time_unit) == (2, {"air": "K"}, "min")
    assert run("compare f long.csv --json").json["records"] == 2
    assert len(run("simulate f wide.csv --json").json["columns"]["air"]) == 400
