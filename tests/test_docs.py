"""Runs the examples in the README and docs/, each page from top to bottom, on tiny data and for two epochs.

Blocks marked `sh` install the project or start a benchmark; tests/benchmarks runs those scripts.
"""

import functools
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from cross_learning.core.networks import hub
from tests.encoders import image_model, reviews, text_model
from tests.helpers import image_tree, write_table
from tests.sweep.helpers import no_figures  # noqa: F401
from tests.training.cluster.processes import finish, started

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def write_ratings(folder):
    ratings = np.random.default_rng(0).uniform(-10, 10, (40, 100)).round(2)
    (folder / "jester").mkdir()
    np.savetxt(folder / "jester" / "jester-data-1.csv", np.c_[np.full(40, 100), ratings], "%g", ",")
    rows = (f"{user},{item + 1},{rating}\n" for (user, item), rating in np.ndenumerate(ratings[:, :8]))
    (folder / "ratings.csv").write_text("user,item,rating\n" + "".join(rows))


def tiny_stand_in(name):
    """The folder of a random model, in place of a download."""
    return (image_model if "dinov2" in name else text_model)(Path(name).resolve()).removeprefix("hf/")


def shortened(line):
    command = line.split()[0]
    if command not in ("fit", "sweep") or "--report" in line or "help" in line:
        return line
    line += " --trainer.max_epochs 2 --trainer.accelerator cpu" + " --seeds 1" * (command == "sweep")
    if command == "sweep" and "--config" in line and "--shard" not in line:
        line += " --epsilons [0.1]"
    if "office_home" in line:
        line += " --model.network mlp"
    return line + " --data.image_size 32" * ("--config office_home" in line or "--config pretrained" in line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_the_examples_run(page, tmp_path, cli, no_downloads, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    image_tree(tmp_path / "photos")
    image_tree(tmp_path / "more_photos", ("art", "photo", "sketch"))
    image_tree(tmp_path / "OfficeHome", ("Art", "Clipart", "Product", "Real World"), count=3)
    write_table(tmp_path / "sites.csv")
    write_ratings(tmp_path)
    reviews().to_csv("reviews.csv", index=False)
    monkeypatch.setattr(hub, "source_of", functools.cache(tiny_stand_in))
    names = {"__name__": "example"}  # a page's blocks run one after the other
    for language, text in re.findall(
        r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    ):
        if named := re.match(r"# (\w+\.(py|yaml))\n", text):
            Path(named[1]).write_text(text)
        elif language == "csv":
            Path("example.csv").write_text(text)
        elif language == "python":
            exec(text, names)
        elif language == "bash":
            for line in text.replace("\\\n", " ").splitlines():
                program, *args = shlex.split(line, comments=True)
                assert program == "cross-learning"
                if "ddp" in args:
                    with started((f"-m cross_learning {shortened(shlex.join(args))}", {})) as processes:
                        finish(processes)
                else:
                    cli(shortened(shlex.join(args)))
        else:
            assert language in ("sh", "text")


def anchors(page):
    """As GitHub names the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("CHANGELOG.md")], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def exists(file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    assert ["#".join(link) for link in links if not exists(*link)] == []
