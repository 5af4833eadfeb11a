"""Several ranks give the answer of one process."""

import pytest
import torch

from tests.helpers import assert_same_state, image_tree
from tests.training.cluster import scenarios
from tests.training.cluster.processes import run_on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module", params=[2, 3])
def job(request, tmp_path_factory):
    folder, ranks = tmp_path_factory.mktemp("job"), request.param
    image_tree(folder / "images")
    run_on_ranks("scenarios", ranks, folder)
    return folder, [torch.load(folder / f"rank{rank}.pt") for rank in range(ranks)]


@pytest.mark.parametrize("name", scenarios.MODELS)
def test_weights_multipliers_and_scores_are_those_of_one_process(job, name):
    state, scores, predicted = scenarios.deterministic(name, 1)
    ranks = [results[name] for results in job[1]]
    assert_same_state(ranks[0][0], state, tolerance=1e-9)
    assert state.get("_extra_state", torch.ones(1)).all()
    for other in ranks:
        assert_same_state(other[0], ranks[0][0])
        assert other[1] == pytest.approx(scores)
    assert sorted(index for rank in ranks for index in rank[2]) == sorted(predicted)
    assert len(set(predicted)) == len(predicted) == 15


@pytest.mark.parametrize("name", ["functional", "parametric", "fine_tuning"])
def test_a_signal_to_one_rank_stops_all_and_the_resumed_run_is_bit_identical(job, name):
    for results in job[1]:
        state, statuses = results[f"{name} resumed"]
        assert statuses == [143, 143, 0]
        assert_same_state(state, job[1][0][f"{name} whole"][0])


def test_intervals_are_those_of_one_process(job):
    assert [results["intervals"] for results in job[1]] == [pytest.approx(scenarios.intervals(1))] * len(job[1])


def test_one_process_resumes_an_epoch_that_several_began(job):
    model = scenarios.new_model("functional")
    assert torch.load(job[0] / "half/checkpoints/last.ckpt")["cross_learning"]["position"] == (1, 2)
    scenarios.stoppable_fit(model, scenarios.uneven_data(), job[0] / "half", precision="64-true")
    assert_same_state(model.state_dict(), scenarios.deterministic("functional", 1)[0], tolerance=1e-9)


def test_auto_gives_the_answer_of_one_process_and_resumes_bit_for_bit(job):
    alone = scenarios.auto(1, "alone", dropout=False)
    for results in job[1]:
        assert_same_state(results["auto"], alone, tolerance=1e-6)
        assert_same_state(results["auto resumed"], job[1][0]["auto whole"])


def test_auto_on_another_network_leaves_all_ranks_with_one_model_whose_head_has_every_row_once(job):
    counts = scenarios.auto_with_gains(1)[key := "tasks.site_head.layer.counts"]
    for results in job[1]:
        assert_same_state(results["gains"], job[1][0]["gains"])
        assert results["gains"][key].tolist() == counts.tolist() and counts.any()


@pytest.mark.parametrize("kind", scenarios.LOADER_KINDS)
def test_plain_loaders_give_the_multipliers_of_one_process_and_score_every_sample_once(job, kind):
    state, scores, _ = scenarios.from_loaders(kind, 1)
    ranks = [results[f"loaders {kind}"] for results in job[1]]
    assert state["_extra_state"].all() and sum(predicted for _, _, predicted in ranks) == 13
    for own_state, own_scores, _ in ranks:
        assert_same_state(own_state, state, tolerance=1e-9)
        assert own_scores == pytest.approx(scores)


def test_ranks_that_disagree_about_their_data_are_all_refused(job):
    for results in job[1]:
        causes = ("their domains", "their classes", "their train domains", "differ in length")
        assert [cause in message for cause, message in zip(causes, results["refusals"], strict=True)] == [True] * 4
