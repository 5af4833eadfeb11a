"""A user's parts and the further targets, from fit to test, predict and export."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sklearn.metrics import mean_poisson_deviance

from cross_learning import load
from cross_learning.core.factories import instantiate
from tests import own_parts
from tests.helpers import IMAGES, QUICK, read_rows, write_table

LAST = "runs/version_0/checkpoints/last.ckpt"
TABLE = f"{QUICK} --data.root t.csv --data.domain site"
PRICE = f"{TABLE} --data.target price --data.ignore [grade]"
PROXIMAL = "tests.own_parts.Proximal"
WITH_STRENGTH = f"{{class_path: {PROXIMAL}, init_args: {{strength: 3}}}}"


@pytest.fixture(autouse=True)
def table(tmp_path):
    write_table(tmp_path / "t.csv")


def scores(cli):
    cli(f"test --ckpt_path {LAST}")
    return json.loads(Path("runs/version_0/metrics.json").read_text())


def exported(cli, domain):
    cli(f"export --ckpt_path {LAST} --domain {domain} --output network.pt2")
    files = {"cross_learning.json": ""}
    return torch.export.load("network.pt2", extra_files=files).module(), json.loads(files["cross_learning.json"])


@pytest.mark.parametrize(
    ("line", "config", "strength"),
    [
        (f"--model.method {PROXIMAL}", "{}", 0.1),
        (f"--model.method '{WITH_STRENGTH}'", "{}", 3),
        ("", f"model: {{method: {WITH_STRENGTH}}}", 3),
        ("", f"model: {WITH_STRENGTH}", 3),
        ("", f"model: {PROXIMAL}", 0.1),
        ("", f"model: {{init_args: {{method: {PROXIMAL}}}}}", 0.1),
        ("", f"model: {{class_path: CrossLearning, init_args: {{method: {WITH_STRENGTH}}}}}", 3),
        (f"--model {PROXIMAL} --config regression", "{}", 0.1),
    ],
)
def test_a_users_method_is_named_in_any_way(cli, line, config, strength):
    Path("mine.yaml").write_text(config)
    method = instantiate(yaml.safe_load(cli(f"fit --config mine.yaml {line} --print_config").out)["model"]).method
    assert (type(method), method.strength) == (own_parts.Proximal, strength)


def test_a_users_method_resumes_with_its_state_is_tested_and_cannot_change(cli, refused):
    cli(f"fit {PRICE} --model tests.own_parts.Tightening --model.metric tests.own_parts.MedianError_worst")
    cli("fit --ckpt_path last --trainer.max_epochs 3")
    found = scores(cli)
    assert found["strength"] == pytest.approx(0.8)
    assert found["test/median_error_worst"] == max(v for k, v in found.items() if k.startswith("test/median_error/"))
    assert "cannot change" in refused(f"fit --ckpt_path last --trainer.max_epochs 4 --model {PROXIMAL}")
    cli("fit --config runs/version_0/config.yaml --name again --trainer.max_epochs 1")
    assert load("runs/again/checkpoints/last.ckpt").history == [{"strength": 0.2}]


def test_a_users_target_task_networks_and_metric_work_together(cli):
    rows = "".join(f"{'ab'[i % 2]},{i},{i % 5}\n" for i in range(40))
    Path("t.csv").write_text(f"site,x,visits\n{rows}")
    parts = "--model.target tests.own_parts.Counts --model.task_networks tests.own_parts.Intercepts"
    data = "--data.target visits --data.task regression --data.test_fraction 0 --data.val_fraction 0.2"
    cli(f"fit {TABLE} {data} {parts} --model.lr 1e-12")
    cli(f"predict --ckpt_path {LAST} --inputs t.csv")
    assert list(read_rows()[0]) == ["input", "domain", "rate"]
    rates, found = (
        [float(row["rate"]) for row in read_rows()],
        json.loads(Path("runs/version_0/metrics.json").read_text()),
    )
    over_all_rows = 0.8 * found["train/deviance"] + 0.2 * found["val/deviance"]
    assert over_all_rows == pytest.approx(mean_poisson_deviance(np.arange(40) % 5, rates), rel=1e-4)
    assert exported(cli, "b")[0](torch.tensor([[1.0]])).exp().item() == pytest.approx(rates[1], rel=1e-5)


def test_a_loss_takes_init_args_and_is_stored(cli):
    cli(f"fit {PRICE} --model.loss '{{class_path: torch.nn.HuberLoss, init_args: {{delta: 0.001}}}}'")
    assert 0 < scores(cli)["test/loss"] < 0.003


def test_label_sets_from_a_table_with_unknown_labels(cli):
    x = np.linspace(-1, 1, 60).round(3)
    rows = "".join(f"{'ab'[i % 2]},{v},{int(v > 0)},{'' if i % 3 == 0 else int(v < -0.3)}\n" for i, v in enumerate(x))
    Path("t.csv").write_text(f"site,x,high,low\n{rows}")
    cli(f"fit {TABLE} --data.target [high,low] --model.lr 0.03 --data.batch_size 8 --trainer.max_epochs 6")
    assert scores(cli)["test/auroc"] == 1
    cli(f"predict --ckpt_path {LAST} --inputs t.csv")
    rows, (network, about) = read_rows(), exported(cli, "a")
    assert (rows[0]["label"], rows[-1]["label"], about["labels"]) == ("low", "high", ["high", "low"])
    written = [[float(row[f"probability/{name}"]) for name in about["labels"]] for row in rows[::2]]
    torch.testing.assert_close(network(torch.tensor(x[::2, None]).float()).sigmoid(), torch.tensor(written))


def test_label_sets_from_a_manifest(tree, cli):
    labels = {"blue_bird": "bird", "cat": "cat;pet", "dog": "dog;pet"}
    files = (path.relative_to(tree) for path in tree.rglob("*.png"))
    Path("list.csv").write_text(
        "path,domain,label\n" + "".join(f"{f},{f.parts[0]},{labels[f.parts[1]]}\n" for f in files)
    )
    cli(f"fit {IMAGES} --data.manifest list.csv --data.label_separator ';' --model.lr 0.01 --data.batch_size 8")
    assert scores(cli)["test/average_precision_worst"] == 1
    cli(f"predict --ckpt_path {LAST} --inputs images/art/cat --domain art")
    assert {row["label"] for row in read_rows()} == {"cat;pet"}


@pytest.mark.parametrize("kind", ["Consensus", "FunctionalCrossLearning"])
def test_a_domain_never_predicts_a_class_that_it_lacks(cli, kind):
    rows = "".join(f"a,{i},{'xyz'[i // 10]}\nb,{i / 3},{'xy'[i // 15]}\n" for i in range(30))
    Path("t.csv").write_text(f"site,v,kind\n{rows}")
    cli(f"fit {TABLE} --data.target kind --model {kind} --model.target domain_classes --model.lr 0.03")
    assert scores(cli)["test/log_loss/b"] < 5
    Path("new.csv").write_text("site,v\na,60\nb,60\n")
    cli(f"predict --ckpt_path {LAST} --inputs new.csv")
    assert [row["label"] == "z" for row in read_rows()] == [True, False]
    assert not exported(cli, "b")[0](torch.linspace(-99, 99, 9)[:, None]).softmax(1)[:, 2].any()
