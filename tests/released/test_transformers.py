"""Checkpoints that were written under transformers 5.0 serve under the version that is installed."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from tests.released import cases_transformers as cases
from tests.released.test_stored_runs import assert_includes

pytestmark = pytest.mark.slow
renamed = pytest.mark.skipif(Version(version("transformers")) < Version("5.20"), reason="it has the names of 5.0")


@pytest.fixture
def expected(tmp_path):
    archive = Path(__file__).parents[1] / "fixtures" / "release_dfa77c2_transformers_5_0.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", [name for name in cases.RUNS if name != "dinov2_half_a_block"])
def test_a_checkpoint_predicts_the_same(name, expected):
    assert_includes(cases.predictions(f"{name}/last.ckpt"), expected["predictions"][name])


@pytest.mark.parametrize("name", cases.RESUMABLE)
def test_a_run_ends_the_same_where_the_weights_keep_their_order(name, expected):
    assert_includes(cases.continued(name), expected["continued"][name])


@renamed
@pytest.mark.parametrize("name", ["vit_copies", "dinov2_adapters"])
def test_an_optimizer_is_not_resumed_on_weights_in_another_order(name, expected, cli):
    assert "start_from" in cli(f"fit --ckpt_path {name}/last.ckpt --name on", status=2).err


@renamed
def test_adapters_on_other_layers_than_they_were_trained_for_are_refused(expected, refused):
    line = "predict --ckpt_path dinov2_half_a_block/last.ckpt --inputs images/art/cat --domain art"
    assert "part of an attention block" in refused(line)
