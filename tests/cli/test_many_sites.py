"""A bare fit on a table, and the sites that come later."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cross_learning
from tests.helpers import IMAGES, image_tree
from tests.sweep.helpers import no_figures  # noqa: F401

FIT = "fit --data.root old.csv --data.domain site --data.target y --trainer.accelerator cpu --name old"
OLD, NEW = (f"runs/{name}/checkpoints/last.ckpt" for name in ("old", "new"))
SHORT = "--trainer.max_epochs 4"


def write_sites(path, levels, rows=30, seed=0, label=lambda y: round(y, 3), note=True):
    """y = 2 x + the site's level + noise of 0.2."""
    rng, lines = np.random.default_rng(seed), ["site,x,note,y"]
    for site, level in levels.items():
        for x in rng.normal(size=rows).round(3):
            lines.append(f"{site},{x},{'ab'[int(x > 0)] if note else ''},{label(2 * x + level + 0.2 * rng.normal())}")
    Path(path).write_text("\n".join(lines) + "\n")


@pytest.fixture(autouse=True)
def old_sites():
    write_sites("old.csv", {"a": 0, "b": 1, "c": -1, "d": 0.5, "far": 6})


def predicted(cli, checkpoint, inputs, *flags):
    cli(f"predict --ckpt_path {checkpoint} --inputs {inputs} {' '.join(flags)}")
    with Path("predictions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def scores(cli, checkpoint, *flags):
    out = cli(f"test --ckpt_path {checkpoint} {' '.join(flags)}").out
    return json.loads(Path(out.split("Metrics: ")[1].strip()).read_text()), out


def test_a_bare_fit_says_how_the_sites_differ_and_logs_its_multipliers(cli):
    out = cli(FIT).out
    assert "Those that differ most: 'far'" in out and "Model: FunctionalCrossLearning, epsilon auto." in out
    claimed = float(out.split("RMSE of about ")[1].split()[0].rstrip("."))
    assert claimed < 0.5 and claimed == pytest.approx(scores(cli, OLD)[0]["test/rmse"], rel=0.3)
    logged = EventAccumulator("runs/old").Reload().Scalars("multiplier/level")[-1].value
    assert logged == pytest.approx(cross_learning.load(OLD).multipliers[0])
    assert "finished" in cli(f"{FIT} --ckpt_path last").out
    assert "Changed" in cli(f"{FIT} --ckpt_path last --trainer.max_epochs 62").out


@pytest.mark.parametrize(
    ("flags", "epsilon", "val_fraction"),
    [
        ("", "auto", 0),
        ("--model.metric mae --data.val_fraction 0.3", "auto", 0.3),
        ("--model.epsilon auto --model.lr 0.002", "auto", 0),
        ("--model.task_networks adapters", "auto", 0),
        ("--model.epsilon 0.1", 0.1, 0.1),
        ("--model.lr=0.01", "auto", 0),
        ("--model.clip 1 --model.optimizer adam --model.network table", "auto", 0),
        ("--model.method auto --model.method.init_args.patience 3", None, 0),
        ("--model.method parametric", None, 0.1),
        ("--model.network mlp", 0.3, 0.1),
        ("--model FunctionalCrossLearning", 0.3, 0.1),
        ("--config mine.yaml", "auto", 0),
    ],
)
def test_only_a_method_a_network_or_an_epsilon_leaves_the_default_model(cli, flags, epsilon, val_fraction):
    Path("mine.yaml").write_text("model: {weight_decay: 0.2}")
    settings = yaml.safe_load(cli(f"{FIT} {flags} --print_config").out)
    assert settings["model"]["init_args"]["epsilon"] == epsilon
    assert settings["data"]["init_args"]["val_fraction"] == val_fraction


def test_a_saved_config_repeats_the_run(cli):
    cli(f"{FIT} {SHORT}")
    cli("fit --config runs/old/config.yaml --name new")
    assert predicted(cli, OLD, "old.csv") == predicted(cli, NEW, "old.csv")


def test_adapt_learns_a_site_from_one_row(cli, refused):
    cli(FIT)
    write_sites("one.csv", {"new": -4}, rows=1, note=False)
    write_sites("later.csv", {"new": -4}, seed=1)
    cli(f"adapt --ckpt_path {OLD} --data.root one.csv --name new")
    (central, out), (adapted, _) = (
        scores(cli, OLD, "--data.root later.csv"),
        scores(cli, NEW, "--data.root later.csv --new_data"),
    )
    assert "central network serves" in out and "all 30 are scored" in out
    assert central["test/rmse"] > 4 and adapted["test/rmse"] < 1.5
    assert "Updated 'new' from 30" in cli(f"adapt --ckpt_path {NEW} --data.root later.csv").out
    assert "already holds a run" in refused(f"adapt --ckpt_path {OLD} --data.root one.csv --name new")
    assert "start_from" in refused(f"fit --ckpt_path {NEW} --trainer.max_epochs 99")
    assert "has no option" in refused(f"adapt --ckpt_path {OLD} --data.root one.csv --data.rot 1")


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--model.epsilon '{a: 1, b: 1, c: 1, d: 2, far: 3}'",
        "--model.epsilon 0.3 --model.task_networks adapters",
        "--model.network tests.helpers.noisy_network --model.lr 0.1",
        "--model ParametricCrossLearning --model.epsilon 0.01",
        "--model FineTuning",
    ],
)
def test_adapt_moves_the_new_sites_alone(cli, flags):
    cli(f"{FIT} {SHORT} {flags}")
    write_sites("new.csv", {"new": -4, "newer": 8}, rows=10)
    cli(f"adapt --ckpt_path {OLD} --data.root new.csv --name new --epochs 8")
    for choice in ("", "--central"):
        assert predicted(cli, NEW, "old.csv", choice) == predicted(cli, OLD, "old.csv", choice)
    assert scores(cli, NEW)[0]["test/rmse"] == scores(cli, OLD)[0]["test/rmse"]
    adapted, central = ([float(row["label"]) for row in predicted(cli, NEW, "new.csv", f)] for f in ("", "--central"))
    assert np.sign(np.subtract(adapted, central).reshape(2, 10).mean(1)).tolist() == [-1, 1]


@pytest.mark.parametrize("marked", [True, False])
def test_adapt_learns_from_all_rows_whether_or_not_they_state_the_runs_split(cli, marked):
    def mark(path):
        header, *rows = Path(path).read_text().splitlines()
        Path(path).write_text(
            f"{header},part\n" + "".join(f"{r},{'test' if i % 3 else 'train'}\n" for i, r in enumerate(rows))
        )

    mark("old.csv")
    cli(f"{FIT} {SHORT} --data.split part")
    write_sites("new.csv", {"new": 2}, rows=6)
    if marked:
        mark("new.csv")
    assert "from 6 samples" in cli(f"adapt --ckpt_path {OLD} --data.root new.csv --name new").out
    write_sites("plain.csv", {"new": 2}, rows=6)
    cli(f"adapt --ckpt_path {OLD} --data.root plain.csv --name plain")
    adapted = predicted(cli, NEW, "plain.csv")
    assert adapted == predicted(cli, "runs/plain/checkpoints/last.ckpt", "plain.csv")
    central = predicted(cli, NEW, "plain.csv", "--central")
    assert (
        np.mean([float(own["label"]) - float(other["label"]) for own, other in zip(adapted, central, strict=True)])
        > 0.3
    )


def test_adapt_takes_a_site_with_one_class(cli):
    write_sites("old.csv", {"a": 0, "b": 3, "c": -3, "d": 1}, label=lambda y: "yes" if y > 0 else "no")
    cli(FIT)
    write_sites("new.csv", {"new": 99}, rows=8, label=lambda y: "yes")
    cli(f"adapt --ckpt_path {OLD} --data.root new.csv --name new")
    after, before = (
        [float(r["probability/yes"]) for r in predicted(cli, NEW, "new.csv", f)] for f in ("", "--central")
    )
    assert np.greater(after, before).all() and np.mean(after) > 0.7


def test_adapt_takes_images(tree, tmp_path, cli):
    cli(f"fit {IMAGES} --name old")
    image_tree(tmp_path / "more", ["sketch"], ["cat"], count=2)
    image_tree(tmp_path / "more", ["clip"], ["cat", "dog"], count=2)
    cli(f"adapt --ckpt_path {OLD} --data.root more --name new --epochs 1")
    assert cross_learning.load(NEW).spec["domains"] == ["art", "photo", "clip", "sketch"]
    assert predicted(cli, NEW, "images", "--domain art") == predicted(cli, OLD, "images", "--domain art")


def test_unknown_domains_go_to_the_central_network_row_by_row(cli, refused):
    cli(f"{FIT} {SHORT}")
    Path("rows.csv").write_text("site,x,note\nfar,1,b\nelsewhere,1,b\n,1,b\nFAR,1,b\n")
    assert "--unknown_domains central" in refused(f"predict --ckpt_path {OLD} --inputs rows.csv")
    rows, central = (predicted(cli, OLD, "rows.csv", flag) for flag in ("--unknown_domains central", "--central"))
    assert [row["domain"] for row in rows] == ["far", "(central)", "(central)", "far"]
    values = [float(row["label"]) for row in rows]
    assert values[1:3] == pytest.approx([float(central[0]["label"])] * 2) and values[0] == values[3] > values[1] + 1


@pytest.mark.parametrize("flags", ["", "--model.network mlp"])
def test_some_of_the_known_sites_get_their_own_scores(cli, flags):
    cli(f"{FIT} {SHORT} {flags}")
    whole = scores(cli, OLD)[0]
    lines = Path("old.csv").read_text().splitlines(True)
    Path("some.csv").write_text("".join(line for line in lines if line.startswith(("site", "b,", "far,"))))
    some = scores(cli, OLD, "--data.root some.csv")[0]
    assert "test/rmse/a" not in some
    assert [some[f"test/rmse/{site}"] for site in ("b", "far")] == pytest.approx(
        [whole[f"test/rmse/{site}"] for site in ("b", "far")], rel=1e-5
    )


def test_other_rows_of_known_sites_are_scored_whole_once_vouched_for(cli, refused):
    cli(f"{FIT} {SHORT}")
    write_sites("later.csv", {"a": 0, "elsewhere": 0}, seed=1)
    assert "--new_data" in refused(f"test --ckpt_path {OLD} --data.root later.csv")
    found = scores(cli, OLD, "--data.root later.csv --new_data")[0]
    rows = predicted(cli, OLD, "later.csv", "--unknown_domains central")
    errors = np.loadtxt("later.csv", delimiter=",", skiprows=1, usecols=3) - [float(row["label"]) for row in rows]
    assert found["test/rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)


@pytest.mark.parametrize("flags", ["", "--model.network mlp"])
def test_start_from_with_only_a_new_site_keeps_the_others_and_the_encoding(cli, flags):
    cli(f"{FIT} {SHORT} {flags}")
    write_sites("new.csv", {"new": -4}, rows=10, note=False)
    cli(f"{FIT} {SHORT} {flags} --data.root new.csv --name new --model.start_from {OLD}")
    for choice in ("", "--central"):
        assert predicted(cli, NEW, "old.csv", choice) == predicted(cli, OLD, "old.csv", choice)
    assert predicted(cli, NEW, "new.csv")[0]["label"] != predicted(cli, NEW, "new.csv", "--central")[0]["label"]


def test_with_many_sites_the_logs_stay_short_and_test_still_scores_each(cli):
    write_sites("old.csv", {f"s{i}": i % 7 for i in range(300)}, rows=5)
    assert len(cli(f"{FIT} {SHORT}").out.splitlines()) < 30
    found, _ = scores(cli, OLD)
    assert len(EventAccumulator("runs/old").Reload().Tags()["scalars"]) < 120
    assert sum(tag.startswith("test/rmse/") for tag in found) == 300


def test_a_table_too_small_for_intervals_still_fits(cli):
    write_sites("old.csv", {"a": 0, "b": 1}, rows=2)
    cli(f"{FIT} {SHORT}")
    assert [(abs(float(row["label"])) < 9, row["lower"]) for row in predicted(cli, OLD, "old.csv")] == [(True, "")] * 4


@pytest.mark.usefixtures("no_figures")
def test_a_sweep_compares_auto_with_the_extremes_or_says_how_to(cli):
    sweep = f"sweep {FIT.removeprefix('fit').removesuffix('--name old')} --trainer.max_epochs 8 --seeds 1 --folds 0"
    assert "--config tables" in cli(f"{sweep} --methods consensus --output without").out
    for number, asked in enumerate(("--methods auto", "--methods consensus --config tables")):
        assert "--config tables" not in cli(f"{sweep} {asked} --output {number}").out
        assert json.loads(Path(f"{number}/summary.json").read_text())["selected"]["method"] == "auto"


@pytest.mark.slow
def test_a_sites_network_exports(cli):
    import onnxruntime

    cli(f"{FIT} {SHORT}")
    inputs = torch.tensor([[0, 1, 0.5], [1, 0, -2.0], [0, 0, 9e4]])
    expected = cross_learning.load(OLD)(inputs, "far").detach()
    for ending in ("pt2", "onnx"):
        cli(f"export --ckpt_path {OLD} --domain far --output far.{ending}")
    torch.testing.assert_close(torch.export.load("far.pt2").module()(inputs), expected)
    (outputs,) = onnxruntime.InferenceSession("far.onnx").run(None, {"inputs": inputs.numpy()})
    np.testing.assert_allclose(outputs, expected, rtol=1e-4, atol=1e-4)
