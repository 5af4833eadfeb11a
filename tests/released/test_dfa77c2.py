"""What the second release stored still has its split, its columns and its figures."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released import cases_dfa77c2 as cases
from tests.released.test_stored_runs import assert_includes
from tests.released.test_transformers import renamed

pytestmark = pytest.mark.slow


@pytest.fixture
def expected(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "release_dfa77c2.tar.xz", tmp_path, filter="data")
    return json.loads(Path("expected.json").read_text())


def checkpoints(names):
    """Those of transformers 5.27 need not open under a version from before its names."""
    return [pytest.param(name, marks=renamed) if name.startswith(("vit", "dinov2")) else name for name in names]


@pytest.mark.parametrize("name", checkpoints([*cases.RUNS, *cases.DERIVED]))
def test_a_checkpoint_scores_and_predicts_the_same(name, expected):
    for encoder in ("bert", "vit", "dinov2"):  # a checkpoint needs no model's folder
        shutil.rmtree(encoder)
    assert_includes(cases.figures(name), expected["figures"][name])


@pytest.mark.parametrize("name", checkpoints(cases.UNFINISHED))
def test_a_stopped_run_ends_with_the_same_figures(name, expected):
    assert expected["continued"][name] != expected["figures"][name]
    assert_includes(cases.continued(name), expected["continued"][name])


@pytest.mark.parametrize("name", checkpoints(cases.RUNS))
def test_a_saved_config_repeats_its_run(name, expected):
    stored = expected["continued" if name == "auto_stopped" else "figures"][name]
    assert_includes(cases.repeated(name), stored, 1e-3 if name == "adapters_head" else 2e-5)  # see assert_trained_alike


@pytest.mark.parametrize("file", cases.ESTIMATORS)
def test_an_estimator_predicts_the_same(file, expected):
    assert_includes(cases.estimates(file), expected["estimates"][file])


@pytest.mark.parametrize("name", cases.TABLES)
def test_rows_keep_their_fingerprints_and_their_split(name, expected):
    assert cases.fingerprints(name) == expected["fingerprints"][name]


def test_a_half_finished_sweep_ends_with_the_same_figures(expected):
    assert_includes(cases.finished_sweep(), expected["sweep"])
