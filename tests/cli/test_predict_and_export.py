"""predict and export."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cross_learning
from tests.helpers import IMAGES, QUICK, image_tree, picture, write_table

CKPT = "--ckpt_path runs/version_0/checkpoints/last.ckpt"
TABLE = f"{QUICK} --data.root t.csv --data.domain site --data.target price --data.ignore [grade]"


def model():
    return cross_learning.load(CKPT.split()[1])


def predictions():
    with Path("predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_images_get_the_named_networks_predictions(tree, cli, refused):
    cli(f"fit {IMAGES} --data.image_size 12")
    pixels = torch.tensor(np.array(Image.open(tree / "art/cat/3.png"))).permute(2, 0, 1)[None] / 255
    for flag, domain in (("--domain art", "art"), ("--domain PHOTO", "photo"), ("--central", None)):
        cli(f"predict {CKPT} --inputs images/art/cat/3.png {flag}")
        (row,), expected = predictions(), model()(pixels, domain).softmax(1).max().item()
        assert list(row) == [
            "input",
            "domain",
            "label",
            "probability",
            *(f"probability/{c}" for c in model().spec["classes"]),
        ]
        assert (row["label"], float(row["probability"])) == ("cat", pytest.approx(expected))
    cli(f"predict {CKPT} --inputs images --domain art")
    assert [row["input"] for row in predictions()] == sorted(map(str, Path("images").rglob("*.png")))
    assert "no domain 'fhoto'" in refused(f"predict {CKPT} --inputs images --domain fhoto")
    assert "--central" in refused(f"predict {CKPT} --inputs images")
    (tree / "broken.png").touch()
    assert "broken.png" in cli(f"predict {CKPT} --inputs images --central", status=2).err
    assert predictions()[0]["domain"] == "art"  # the earlier file is whole
    cli(f"predict {CKPT} --inputs images --central --skip_unreadable")
    assert len(predictions()) == 60


def test_cells_stay_text_in_a_spreadsheet(tmp_path, cli):
    image_tree(tmp_path / "images", ["@home", "b"], ["=1+1", "-x", '+"a,b"'])
    cli(f"fit {IMAGES}")
    picture("x").save("=cmd.png")
    cli(f"predict {CKPT} --inputs =cmd.png --domain @home")
    (row,) = predictions()
    assert (row["input"], row["domain"]) == ("'=cmd.png", "'@home") and row["label"] in ("'=1+1", "'-x", '\'+"a,b"')


def test_a_tables_rows_go_to_their_own_domains(cli, refused):
    write_table(Path("t.csv"))
    cli(f"fit {TABLE}")
    Path("new.csv").write_text("Size;colour;site\n40,5;RED;south\n;purple;north\n")
    cli(f"predict {CKPT} --inputs new.csv")
    mean = model().spec["columns"][1]["mean"]
    expected = [
        model()(torch.tensor([x]), site).item() for x, site in (([0, 0, 1, 40.5], "south"), ([0, 0, 0, mean], "north"))
    ]
    assert [float(row["label"]) for row in predictions()] == pytest.approx(expected)
    assert "overwrite" in refused(f"predict {CKPT} --inputs new.csv --output new.csv")
    Path("new.csv").write_text("size,colour,site\n1,red,east\n")
    assert "Row 1" in refused(f"predict {CKPT} --inputs new.csv")


WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["cross_learning"] = sys.modules["datamodules"] = None
import numpy as np, onnxruntime, torch

found = {}
for name in sys.argv[1:]:
    inputs, extra = np.load(f"{name}.npy"), {"cross_learning.json": ""}
    program = torch.export.load(f"{name}.pt2", extra_files=extra).module()
    session = onnxruntime.InferenceSession(f"{name}.onnx", providers=["CPUExecutionProvider"])
    assert session.get_modelmeta().custom_metadata_map == extra
    found[name] = json.loads(extra["cross_learning.json"])["classes"], [
        np.concatenate([run(inputs[:1]), run(inputs[1:])]).tolist()
        for run in (lambda x: program(torch.tensor(x)).numpy(), lambda x: session.run(None, {"inputs": x})[0])
    ]
print(json.dumps(found))
"""


@pytest.mark.slow
def test_exported_networks_match_in_a_process_without_the_package(tree, cli, no_downloads):
    write_table(Path("t.csv"))
    cases = {
        "cnn": (f"{IMAGES} --model.network small_cnn", "photo"),
        "backbone": (f"{IMAGES} --data.image_size 32 --model.backbone timm/test_resnet --model SharedTrunk", "art"),
        "table": (TABLE, None),
        "stacked": (f"{QUICK} --data SyntheticRegressionDataModule --data.tasks 9", "task_7"),
    }
    expected = {}
    for name, (options, domain) in cases.items():
        cli(f"fit {options} --name {name}")
        trained = cross_learning.load(path := f"runs/{name}/checkpoints/last.ckpt")
        np.save(name, inputs := torch.rand(6, *trained.spec["input_shape"]))
        expected[name] = trained.spec["classes"], trained(inputs, domain).detach()
        for ending in ("pt2", "onnx"):
            cli(f"export --ckpt_path {path} {f'--domain {domain}' if domain else '--central'} --output {name}.{ending}")
    result = subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE, *cases], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for name, (classes, outputs) in json.loads(result.stdout).items():
        assert classes == expected[name][0]
        np.testing.assert_allclose(outputs, [expected[name][1]] * 2, rtol=1e-4, atol=1e-4)


def test_every_checkpoint_has_the_intervals_of_its_own_weights(cli):
    write_table(Path("t.csv"))
    options = f"{TABLE} --data.val_fraction 0.3 --model Agnostic --model.scheduler constant"
    cli(f"fit {options} --trainer.max_epochs 1 --name early")
    cli("fit --ckpt_path runs/early/checkpoints/last.ckpt --trainer.max_epochs 2 --name resumed")
    cli(f"fit {options}")
    early, resumed = (cross_learning.load(f"runs/{name}/checkpoints/last.ckpt") for name in ("early", "resumed"))
    assert early.intervals != resumed.intervals == model().intervals


def test_columns_are_kept_as_typed_after_empty_intervals(cli, refused):
    write_table(Path("t.csv"))
    cli(f"fit {TABLE} --data.val_fraction 0")
    Path("new.csv").write_text('ID,size,colour,site,label\n007,40.50,red,south,=1+1\n1e3,,red,north,"a, b"\n')
    assert "lower and upper are empty" in cli(f"predict {CKPT} --inputs new.csv --keep [ID,size,label]").out
    assert list(predictions()[0])[3:] == ["probability", "lower", "upper", "ID", "size", "input/label"]
    assert [list(row.values())[4:] for row in predictions()] == [
        ["", "", "007", "40.50", "'=1+1"],
        ["", "", "1e3", "", "a, b"],
    ]
    assert "'name'" in refused(f"predict {CKPT} --inputs new.csv --keep name")
