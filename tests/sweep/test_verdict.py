"""The rule that selects, on made-up outcomes whose noise is known."""

import numpy as np
import pytest
from scipy import stats

from cross_learning.core.metrics import Accuracy
from cross_learning.sweep.intervals import paired_difference
from cross_learning.sweep.plan import Plan
from cross_learning.sweep.selection import Outcome
from cross_learning.sweep.store import Store
from cross_learning.sweep.verdict import sentences

SPEC = {"domains": ["a", "b"], "classes": ["x", "y"]}


def labels(count):
    places = np.arange(count)
    return {"domains": places % 2, "targets": places // 2 % 2, "indices": places, "groups": places}


def outcome_of(folder, correct, losses=None, groups=None, failed=None, version=2):
    """A sweep of one seed. `correct` holds each method's validation outcomes; on test agnostic alone is right."""
    store, count = Store(folder), len(correct["consensus"])
    store.plan = Plan({name: {"init_args": {}} for name in correct}, {name: [0.1] for name in correct}, 1)
    store.data, store.format = {"spec": SPEC, "metric": "accuracy", "counts": {"val": count}}, version
    for candidate in store.plan.candidates():
        own, on_test = correct[candidate.method], np.full(40, candidate.method == "agnostic")
        val = labels(count) | {"correct": own, "loss": (losses or {}).get(candidate.method, np.ones(count))}
        val |= {} if groups is None else {"groups": groups}
        rows = labels(40) | {"correct": on_test} | {f"val/{name}": values for name, values in val.items()}
        result = {"status": "done", "metrics": {"val/accuracy": own.mean(), "test/accuracy": on_test.mean()}}
        store.record(candidate, 0, {"status": "failed"} if candidate.method == failed else result, rows)
    return Outcome(store)


def leading(count, wins, losses):
    """Agnostic alone is right in `wins` samples, and the others alone in `losses`."""
    places = np.arange(count)
    others = places >= wins
    return {"consensus": others, "agnostic": places < count - losses, "fine_tuning": others}


def test_a_lead_within_noise_gives_the_simplest_and_a_clear_one_the_leader(tmp_path):
    close = outcome_of(tmp_path, leading(73, 5, 2))
    assert close.selected.method == "consensus" and "within noise" in sentences(close)[0]
    assert "train one model" not in " ".join(sentences(close))
    clear = outcome_of(tmp_path, leading(730, 50, 20))
    assert clear.selected.method == "agnostic" and "noise" not in sentences(clear)[0]
    assert "train one model per domain" in " ".join(sentences(clear))


def test_the_interval_is_that_of_a_paired_mean_and_counts_a_group_once(tmp_path):
    correct = leading(1000, 100, 60)
    gains = correct["agnostic"].astype(float) - correct["consensus"]
    for size in (1, 10):
        outcome = outcome_of(tmp_path, correct, groups=np.arange(1000) // size)
        change, half_width = outcome.held_out.difference(outcome.chosen["agnostic"], outcome.chosen["consensus"])
        assert change == pytest.approx(0.04)
        assert half_width == pytest.approx(1.96 * stats.sem(gains.reshape(-1, size).mean(1)), rel=0.12)
        assert outcome.selected.method == ("agnostic" if size == 1 else "consensus")


@pytest.mark.parametrize(("gain", "method"), [(0.2, "fine_tuning"), (0.005, "consensus")])
def test_among_equal_scores_a_clearly_lower_loss_counts(tmp_path, gain, method):
    outcome = outcome_of(tmp_path, leading(73, 5, 2), losses={"fine_tuning": np.full(73, 1 - gain)})
    assert outcome.selected.method == method and "within noise" in sentences(outcome)[0]


def test_a_stored_sweep_keeps_the_best_score_whatever_its_lead(tmp_path):
    assert outcome_of(tmp_path, leading(73, 5, 2), version=1).selected.method == "agnostic"


def test_a_failed_run_is_in_the_headline(tmp_path):
    verdict = sentences(outcome_of(tmp_path, leading(730, 50, 20), failed="fine_tuning"))
    assert verdict[0].startswith("1 run(s) failed") and "train one model" not in " ".join(verdict)


def test_samples_are_paired_in_whatever_order_they_were_scored():
    rng = np.random.default_rng(0)
    rows, order = labels(200) | {"correct": rng.random(200) < 0.5}, rng.permutation(200)
    shuffled = {name: values[order] for name, values in rows.items()}
    assert not np.any(paired_difference([rows], [shuffled], SPEC, Accuracy(), "mean"))
