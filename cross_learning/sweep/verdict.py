"""A sweep's recommendation, in sentences. The first is the headline, and holds any qualification."""

from cross_learning.sweep.plan import EXTREMES, SMALL_VALIDATION, Candidate
from cross_learning.sweep.selection import Outcome

_ADVICE = {"consensus": "one model for all domains", "agnostic": "one model per domain"}


def sentences(outcome: Outcome) -> list[str]:
    """What was chosen on held-out samples and why, and then how it fares on test."""
    failed = outcome.unfinished("failed")
    failures = f" {len(failed)} run(s) failed." if failed else ""
    if not outcome.has_validation:
        return [
            f"There is no validation split, so nothing is recommended. All scores are from the last epoch.{failures}"
        ]
    if outcome.selected is None and outcome.complete:
        remedy = "Raise their number, or change the metric."
        return [f"{outcome.metric} is undefined on the validation samples. {remedy}{failures}"]
    if outcome.selected is None:
        return [f"No candidate has finished all its runs, so nothing is recommended yet.{failures}"]
    choice, reasons = _reasons(outcome, outcome.selected)
    if failed:
        headline = f"{len(failed)} run(s) failed. Of the settings that finished: {choice}."
    else:
        headline = f"Recommended{' so far' * bool(outcome.unfinished('missing'))}: {choice}."
    return [headline, *reasons, *_on_test(outcome, outcome.selected)]


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _reasons(outcome: Outcome, selected: Candidate) -> tuple[str, list[str]]:
    """The choice as the headline gives it, and further sentences."""
    held_out, where, lines = outcome.held_out, outcome.selected_on, []
    tied, level = (
        list(dict.fromkeys(c.method for c in group if c.method != selected.method))
        for group in (outcome.leaders, outcome.within_noise)
    )
    choice = f"{selected}, the best {where}"
    if tied:
        choice = f"{selected}, the simplest of {len(tied) + 1} methods that are within noise of each other {where}"
        lines.append(f"The other{'s are' if tied[1:] else ' is'} {_listed(tied)}.")
    elif level:
        choice = f"{selected}, with the lowest loss of {len(level) + 1} methods that are within noise {where}"
    if behind := [method for method in level if method not in tied]:
        lines.append(f"Within noise in {outcome.metric}, but with a higher loss: {_listed(behind)}.")
    if (rival := held_out.best([c for c in outcome.complete if c.method != selected.method])) is not None:
        change, half_width = held_out.difference(selected, rival)
        if outcome.store.format > 1:
            lines.append(f"Against {rival} {where}: {outcome.judged(change, half_width)}.")
        elif level := [rival.method] * (abs(change) <= half_width):
            lines.append(f"Its lead over {rival} on validation is within noise.")
    if selected.method in EXTREMES and not (level or outcome.unfinished("missing") or outcome.unfinished("failed")):
        lines.append(f"The best choice is an extreme: train {_ADVICE[selected.method]}.")
    if level and not outcome.plan.folds and outcome.store.data["counts"]["val"] < SMALL_VALIDATION:
        lines.append(f"This rests on {outcome.store.data['counts']['val']} validation samples. --folds 5 uses more.")
    return choice, lines


def _on_test(outcome: Outcome, selected: Candidate) -> list[str]:
    rivals: dict[str, Candidate | str] = {
        method: outcome.chosen[method] for method in EXTREMES if method in outcome.chosen and method != selected.method
    }
    if (baseline := outcome.best_baseline()) is not None:
        rivals[f"the best simple baseline ({baseline})"] = baseline
    lines = [
        f"Against {name} on test: {outcome.judged(*(values[-1] for values in outcome.difference(selected, rival)))}."
        for name, rival in rivals.items()
    ]
    if outcome.plan.seeds == 1:
        lines.append("With one seed the intervals leave out the noise of training. Raise --seeds.")
    if (refit := outcome.refit) is not None and (score := refit["metrics"].get(f"test/{outcome.metric}")) is not None:
        lines.append(
            f"Refitted on all training and validation samples, its test {outcome.metric} is {outcome.number(score)}."
        )
    return lines
