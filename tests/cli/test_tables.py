"""Names in options stay text, and the commands say what the reader did."""

import json
from pathlib import Path

import pandas as pd
import pytest

from cross_learning import load
from tests.datamodules.tables.helpers import cycled, plots, saved

TABLE = "--data.root t.csv --data.domain site --data.target y"
BRIEF = "--model.method functional --trainer.max_epochs 1"


@pytest.mark.parametrize(
    ("typed", "name"), [("[no]", "no"), ("[2020]", "2020"), ("width", "width"), ("[010]", "010"), ("[1e3]", "1e3")]
)
@pytest.mark.parametrize("in_file", [False, True])
def test_a_columns_name_stays_text(cli, typed, name, in_file):
    others = {"no", "2020", "010", "1e3"}
    saved(plots().assign(**dict.fromkeys(sorted(others), cycled("0.5", "1.5"))))
    Path("c.yaml").write_text(f"data:\n  class_path: TableDataModule\n  init_args:\n    ignore: {typed}\n")
    option = "--config c.yaml" if in_file else f"--data.ignore {typed}"
    found = json.loads(cli(f"inspect {TABLE} {option} --json").out)["columns"]
    assert {column["name"] for column in found} == {"width", "depth", "kind", *others} - {name}


def test_a_sites_name_stays_text_in_epsilon_and_in_the_saved_options(cli):
    saved(plots().assign(site=cycled("001", "002", "010")))
    cli(f"fit {TABLE} {BRIEF} --model.epsilon '{{001: 0.1, 002: 0.2, 010: 0.3}}' --name a")
    cli("fit --config runs/a/config.yaml --name b")
    for name in "ab":
        assert load(f"runs/{name}/checkpoints/last.ckpt").hparams["epsilon"] == {"001": 0.1, "002": 0.2, "010": 0.3}


def test_an_exponent_is_a_number_as_a_rate_and_text_as_a_name(cli):
    saved(plots())
    Path("c.yaml").write_text("model:\n  init_args:\n    method: functional\n    lr: 1e-3\n")
    cli(f"fit {TABLE} --config c.yaml --trainer.max_epochs 1 --name 1e-3")
    assert load("runs/1e-3/checkpoints/last.ckpt").hparams["lr"] == 0.001


def test_inspect_shows_each_column_and_fit_repeats_its_notes(cli):
    saved(
        plots().assign(day=cycled("2024-01-31", "2024-03-01"), kind=cycled("Elm", "elm", "oak"), depth=cycled(1, 7.5))
    )
    shown = [" ".join(line.split()) for line in cli(f"inspect {TABLE}").out.splitlines()]
    assert any(line.startswith("depth number") and "1 to 7.5" in line for line in shown)
    assert any(line.startswith("day date") and "2024-01-31 to 2024-03-01" in line for line in shown)
    said = cli(f"fit {TABLE} {BRIEF}").out
    assert "'Elm', 'elm' are taken as one value" in said and "--data.merge_spellings" in said


def test_predictions_keep_labels_and_sites_as_typed_whatever_the_codes_spelling(cli):
    frame = plots().assign(site=cycled("001", "010"), code=cycled(1, 2, 3, 4), y=cycled("01", "02", "02"))
    saved(frame), saved(frame.assign(code=frame["code"].astype(float)), "floats.csv")
    cli(f"fit {TABLE} {BRIEF} --data.categorical [code] --name a")
    for name in ("t", "floats"):
        cli(f"predict --ckpt_path runs/a/checkpoints/last.ckpt --inputs {name}.csv --output {name}-out.csv")
    found = pd.read_csv("t-out.csv", dtype=str)
    assert Path("floats-out.csv").read_text() == Path("t-out.csv").read_text()
    assert set(found["label"]) <= {"01", "02"} and set(found["domain"]) == {"001", "010"} and "probability/01" in found


def test_adapt_repeats_the_readers_notes_and_test_names_an_overlap(cli, refused):
    saved(plots())
    saved(plots(20).assign(site="east", y=["-9999", "", *plots(18)["y"]]), "east.csv")
    cli(f"fit {TABLE} --trainer.max_epochs 2 --data.test_fraction 0 --name a")
    said = cli("adapt --ckpt_path runs/a/checkpoints/last.ckpt --data.root east.csv").out
    assert "-9999 on line 2" in said and "1 row (line 3) is left out" in said
    assert "The run trained on 60 of these samples" in refused("test --ckpt_path runs/a/checkpoints/last.ckpt")
