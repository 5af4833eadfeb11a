"""export without --domain: one file for all domains."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch

import cross_learning
from cross_learning.export import text
from cross_learning.export.all_domains import Served
from cross_learning.export.graph import ML_OPSET, OPSET, Graph, declared
from cross_learning.export.programs import trace
from tests.helpers import IMAGES, datamodule, noisy_network, site_frame, tensors, trainer

WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["cross_learning"] = sys.modules["datamodules"] = sys.modules["torch"] = None
import onnxruntime, pandas as pd

rows, found = pd.read_csv("new.csv", dtype=str, keep_default_na=False), {}
for name in sys.argv[1:]:
    session = onnxruntime.InferenceSession(f"{name}.onnx", providers=["CPUExecutionProvider"])
    feed = {
        given.name: rows[given.name].to_numpy(object) if given.type == "tensor(string)"
        else pd.to_numeric(rows[given.name], errors="coerce").to_numpy(float)
        for given in session.get_inputs()
    }
    parts = [session.run(None, {key: cells[at] for key, cells in feed.items()}) for at in (slice(1), slice(1, None))]
    found[name] = {output.name: a.tolist() + b.tolist() for output, a, b in zip(session.get_outputs(), *parts)}
print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_table_model_matches_predict_on_raw_columns_in_a_process_without_the_package(cli):
    rows = site_frame().rename(columns={"size": "Floor Area", "colour": "label"})
    rows.loc[::9, "label"] = rows.loc[::7, "Floor Area"] = None
    rows["Day"] = pd.date_range("2020-01-01", periods=len(rows), freq="9D").astype(str)
    rows["zip"] = np.resize(["02134", "10001"], len(rows))
    rows.to_csv("t.csv", index=False)
    new = rows.head(10).astype(object)
    new["site"] = ["north", " NORTH ", "ZÜRICH", "Zu\u0308rich", "far_south", "Far  South", "east", "", "nor th", "x"]
    new["label"] = ["red", "RED ", "CAFÉ", "", "N/A", "purple", "Light_Green", "light\tgreen", "café", "?"]
    new.loc[[1, 2, 3], "Floor Area"] = ["", 1e9, -9999]
    new.loc[[4, 5], ["Day", "zip"]] = [["", "2134"], ["2031-05-06 07:08:09", "10001.0"]]
    new.to_csv("new.csv", index=False)
    expected = {}
    for target, other in (("price", "grade"), ("grade", "price")):
        data = f"--data.root t.csv --data.domain site --data.target {target} --data.ignore [{other}]"
        cli(f"fit {data} --data.missing [-9999,N/A] --trainer.max_epochs 4 --trainer.accelerator cpu --name {target}")
        checkpoint = f"--ckpt_path runs/{target}/checkpoints/last.ckpt"
        cli(f"export {checkpoint} --output {target}.onnx")
        onnx.checker.check_model(f"{target}.onnx")
        cli(f"predict {checkpoint} --inputs new.csv --unknown_domains central")
        expected[target] = pd.read_csv("predictions.csv")
    result = subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE, *expected], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    price, grade = json.loads(result.stdout).values()
    assert price["served_by"] == ["north"] * 2 + ["Zürich"] * 2 + ["far south"] * 2 + ["(central)"] * 4
    assert price["served_by"] == expected["price"]["domain"].tolist()
    for name, column in (("value", "label"), ("lower", "lower"), ("upper", "upper")):
        np.testing.assert_allclose(price[name], expected["price"][column], rtol=1e-5)
    np.testing.assert_allclose(grade["probabilities"], expected["grade"].filter(like="probability/"), atol=1e-5)
    assert grade["label_"] == expected["grade"]["label"].tolist()


@pytest.mark.slow
def test_an_image_model_takes_the_domains_name(tree, cli):
    cli(f"fit {IMAGES} --model Agnostic --name a")
    for ending in ("onnx", "pt2"):
        assert "get NaN" in cli(f"export --ckpt_path runs/a/checkpoints/last.ckpt --output a.{ending}").out
    model, images = cross_learning.load("runs/a/checkpoints/last.ckpt"), torch.rand(3, 3, 8, 8)
    expected = torch.cat([model.predict_rows(images[:2], torch.tensor([1, 0])), torch.full((1, 3), torch.nan)]).detach()
    feed = {"inputs": images.numpy(), "domain": np.array(["Photo", "art", "sketch"], dtype=object)}
    outputs, served_by = onnxruntime.InferenceSession("a.onnx").run(None, feed)
    assert served_by.tolist() == ["photo", "art", ""]
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    np.testing.assert_allclose(
        torch.export.load("a.pt2").module()(images, torch.tensor([1, 0, -1])), expected, atol=1e-5
    )


@pytest.mark.slow
def test_the_default_model_for_images_exports_with_its_gains_and_without_its_sums(tree, cli):
    cli(f"fit {IMAGES} --model.network small_cnn --name a")
    for output in ("a.onnx", "a.pt2", "art.pt2 --domain art"):
        cli(f"export --ckpt_path runs/a/checkpoints/last.ckpt --output {output}")
    model, images = cross_learning.load("runs/a/checkpoints/last.ckpt"), torch.rand(3, 3, 8, 8)
    expected, program = model(images, ["photo", "art", None]).detach(), torch.export.load("a.pt2")
    feed = {"inputs": images.numpy(), "domain": np.array(["photo", "art", "sketch"], dtype=object)}
    np.testing.assert_allclose(onnxruntime.InferenceSession("a.onnx").run(None, feed)[0], expected, atol=1e-4)
    np.testing.assert_allclose(program.module()(images, torch.tensor([1, 0, -1])).detach(), expected, atol=1e-4)
    np.testing.assert_allclose(torch.export.load("art.pt2").module()(images)[1].detach(), expected[1], atol=1e-4)
    assert model.tasks.site_head.layer.sums.any()
    assert not any(values.dtype == torch.float64 for values in (program.state_dict | program.constants).values())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("FunctionalCrossLearning", {"task_networks": "stacked", "target": "domain_classes"}),
        ("FunctionalCrossLearning", {"task_networks": "adapters"}),
        ("FunctionalCrossLearning", {"network": noisy_network}),
        ("FunctionalCrossLearning", {"task_networks": "heads"}),
        ("Consensus", {}),
    ],
)
def test_any_task_networks_serve_mixed_rows(kind, options):
    model = getattr(cross_learning, kind)(lr=0.05, **options)
    trainer(4).fit(model, datamodule(tensors((12, 7, 2))))
    inputs, domains = torch.randn(6, 4), torch.tensor([2, -1, 0, 1, 3, 2])
    program = trace(Served(model.eval()), inputs[:2], domains[:2]).module()
    torch.testing.assert_close(program(inputs, domains), model.predict_rows(inputs, domains.where(domains < 3, -1)))


def run(nodes, texts, kind):
    graph = Graph()
    graph.rename(nodes(graph, "texts"), "result")
    ends = [declared("texts", "STRING", "rows")], [declared("result", kind, "rows")]
    opsets = [onnx.helper.make_opsetid("", OPSET), onnx.helper.make_opsetid("ai.onnx.ml", ML_OPSET)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "test", *ends), opset_imports=opsets, ir_version=10
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"texts": np.array(texts, dtype=object)})[0].tolist()


@pytest.mark.parametrize(
    "texts",
    [
        [
            "  New   York ",
            "new__york",
            "ÉCOLE\u00a0Normale",
            "e\u0301cole",
            "Straße",
            "ЖЮЛЯ",
            "ΟΔΟΣ",
            "οδος",
            "東京",
            "m²",
        ],
        [""],
        [" ", "_", "a"],
    ],
)
def test_onnx_folds_text_as_the_reader_does(texts):
    expected = list(map(text.folded, texts))
    assert run(lambda graph, given: text.fold(graph, given, expected), texts, "STRING") == expected


def test_onnx_reads_iso_dates_as_pandas_does():
    dates = ["1970-01-01", "2024-02-29", "1900-03-01", "2100-12-31 23:59", "2008-09-08T08:09:07.5Z"]
    dates += ["2000-01-31 06:00:00+00:00"]
    days = (pd.to_datetime(dates, format="ISO8601", utc=True) - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    found = run(
        lambda graph, given: text.days_of(graph, given, zoned=False), [*dates, "", "01/02/2020", "2020-13-01"], "DOUBLE"
    )
    np.testing.assert_allclose(found, [*days, np.nan, np.nan, np.nan], rtol=0, atol=1e-8)
