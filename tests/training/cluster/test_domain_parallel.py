"""Ranks that each hold their own domains give the answer and the checkpoint of one process."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cross_learning
from tests.helpers import assert_same_state, datamodule, image_tree, loaders, saved_state, tensors, trainer
from tests.training.cluster import dealt
from tests.training.cluster.processes import run_on_ranks
from tests.training.cluster.scenarios import new_model

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("dealt")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("dealt")):
        image_tree(Path("images"), ("art", "photo", "sketch"))
        data = datamodule(tensors(dealt.SIZES, seed=1), **dealt.SPLIT)
        (run := trainer(**dealt.job(1))).fit(new_model("parametric", network=dealt.normed), data)
        run.save_checkpoint("earlier.ckpt")
        (run := trainer(**dealt.job(1))).fit(new_model("exact", classes=3), loaders(tensors(dealt.SIZES), 7))
        run.save_checkpoint("loaders.ckpt")
        dealt.relay(1, (0, 2))
    for ranks in (2, 3):
        run_on_ranks("dealt", ranks, folder)
    return folder


@pytest.fixture(scope="module")
def jobs(folder):
    """For two and for three ranks, each rank's results."""
    return [[torch.load(folder / f"rank{rank}_of_{ranks}.pt") for rank in range(ranks)] for ranks in (2, 3)]


@pytest.mark.parametrize("name", dealt.COMPARED)
def test_the_checkpoint_and_the_scores_are_those_of_one_process(folder, jobs, name):
    for start in ("earlier.ckpt", "loaders.ckpt"):
        shutil.copy(folder / start, start)
    alone, tolerance = dealt.COMPARED[name](1), 1e-6 if "auto" in name else 1e-9
    assert name in jobs[0][0] and alone["state"].get("_extra_state", torch.ones(1)).any()
    for results in (results[name] for job in jobs for results in job if name in results):
        assert_same_state(results["state"], alone["state"], tolerance)
        assert_same_state(results["optimizer"]["state"], alone["optimizer"]["state"], tolerance)
        assert results["optimizer"]["param_groups"] == alone["optimizer"]["param_groups"]
        assert results["scores"] == pytest.approx(alone["scores"], rel=1e-5)
        assert results["intervals"] == pytest.approx(alone["intervals"])
        assert_same_state(results["held"], {key: results["state"][key] for key in results["held"]})


@pytest.mark.parametrize(("name", "key"), [("functional", "networks.{}.0"), ("shared_trunk", "heads.networks.{}")])
def test_a_rank_holds_only_its_share_which_is_dealt_by_rows(jobs, name, key):
    held = [
        [[t for t in range(4) if f"tasks.{key.format(t)}.weight" in own[name]["held"]] for own in job] for job in jobs
    ]
    assert held == [[[1, 2], [0, 3]], [[1], [3], [0, 2]]]  # of 22, 53, 3 and 30 rows


def test_a_rank_reads_and_serves_only_its_domains_and_every_sample_is_predicted_once(jobs):
    read, served, predicted = zip(*(results["reads"] for results in jobs[1]), strict=True)
    assert read == served == (["d1"], ["d3"], ["d0", "d2"])
    assert sorted(index for own in predicted for index in own) == sorted(dealt.reads(1)[2])


def test_domains_of_different_shapes_train_alike_and_all_shape_the_centres_statistics(jobs):
    alone = dealt.shapes(1)["state"]
    weights = [key for key in alone if key.endswith(("weight", "bias", "_extra_state"))]
    for state in (results["shapes"]["state"] for job in jobs for results in job):
        assert_same_state({key: state[key] for key in weights}, {key: alone[key] for key in weights}, 1e-9)
        assert 0.5 < (state["central.1.running_var"] / alone["central.1.running_var"]).mean() < 2


def test_an_unseeded_script_starts_all_domains_from_one_network(jobs):
    assert all(torch.equal(results["unseeded"], job[0]["unseeded"]) for job in jobs for results in job)


def test_an_overflow_on_one_rank_skips_the_step_on_all(jobs):
    for job in jobs:
        assert [results["overflow"][0] for results in job] == [4] * len(job)
        assert all(torch.equal(results["overflow"][1], job[0]["overflow"][1]) for results in job)


def test_a_signal_to_one_rank_stops_all_and_the_resumed_run_is_bit_identical(jobs):
    for results in (results for job in jobs for results in job):
        assert results["resumed"][0] == [143, 143, 0]
        assert_same_state(results["resumed"][1], results["whole"][1])


def test_a_run_passes_between_one_process_plain_ddp_and_two_and_three_ranks(folder, jobs):
    assert [job[0]["relay"] for job in jobs] == [[(1, 2), (1, 4), (2, 1)], [(3, 0)]]
    model = cross_learning.load(folder / "relay/checkpoints/last.ckpt")
    assert_same_state(model.state_dict(), dealt.relay(1, None)["state_dict"], 1e-9)


def test_every_rank_gets_the_same_clear_refusal(jobs):
    for job in jobs:
        assert {expected: message for expected, message in job[0]["refusals"].items() if expected not in message} == {}
        assert [results["refusals"] for results in job] == [job[0]["refusals"]] * len(job)


def test_the_command_resumes_tests_and_logs_every_domain_as_one_process_does(folder):
    def logged(run):
        tags = EventAccumulator(str(run)).Reload().Tags()["scalars"]
        return json.loads((run / "metrics.json").read_text()), set(tags), saved_state(run / "checkpoints/last.ckpt")

    shutil.copytree(folder / "images", "images")
    dealt.command(1)
    metrics, tags, state = logged(Path("runs/on_1"))
    assert {"multiplier/sketch", "val/accuracy/art", "test/accuracy/photo"} <= tags & metrics.keys()
    for own_metrics, own_tags, own_state in (logged(folder / f"runs/on_{ranks}") for ranks in (2, 3)):
        assert own_metrics == pytest.approx(metrics, rel=1e-5) and own_tags == tags
        assert_same_state(own_state, state, 1e-9)
