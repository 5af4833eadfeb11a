"""Every method and layout that a release stored still scores, predicts and trains on with the same figures."""

import functools
import json
import shutil
from pathlib import Path

import pytest

from tests.released import cases


@pytest.fixture
def expected(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "release_42a0912.zip", tmp_path)
    return json.loads(Path("expected.json").read_text())


def close_to(value, tolerance=2e-5):
    if isinstance(value, list):
        return [close_to(entry, tolerance) for entry in value]
    return value if isinstance(value, str) else pytest.approx(value, rel=2e-4, abs=tolerance)


def assert_includes(found, expected, tolerance=2e-5):
    for key, value in expected.items():
        assert found[key] == close_to(value, tolerance), key


def assert_trained_alike(name, found, expected):
    """A bias before a normalisation layer has no gradient but rounding error, which depends on the processor.

    Adam scales that up to whole steps of 0.02, so such biases are left out, and the rest moves a little with them.
    """
    noise = {"functional_images": (".0.bias",), "parametric_images": (".1.bias", ".running_mean")}.get(name, ())
    assert_includes(found, {k: v for k, v in expected.items() if not k.endswith(noise)}, 2e-3 if noise else 2e-5)


@pytest.mark.parametrize("name", [*cases.CASES, "ranking"])
def test_a_checkpoint_gives_the_same_figures(name, expected):
    for observation, values in expected[name].items():
        compare = functools.partial(assert_trained_alike, name) if observation == "continued" else assert_includes
        compare(getattr(cases, observation)(name), values)


@pytest.mark.parametrize("name", cases.CASES)
def test_a_saved_config_repeats_its_run(name, expected):
    found, stored = cases.repeated(name), cases.state_of(f"{name}/last.ckpt")
    assert found.keys() == stored.keys()
    assert_trained_alike(name, found, stored)


def test_rows_and_users_keep_their_fingerprints_and_their_split(expected):
    assert cases.fingerprints() == expected["fingerprints"]


def test_a_half_finished_sweep_ends_with_the_same_columns_first(expected):
    found = cases.finished_sweep()
    for (title, cells), (released_title, released_cells) in zip(found, expected["sweep"], strict=False):
        assert title.removesuffix(".1") == released_title  # which the release gave to two columns
        assert cells == close_to(released_cells), title
    assert len(found) >= len(expected["sweep"])
