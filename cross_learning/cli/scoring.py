"""validate and test."""

import errno
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from cross_learning import fitting
from cross_learning.cli import printing, runs
from cross_learning.cli.devices import describe_devices, ending_ranks
from cross_learning.cli.options import Options
from cross_learning.cli.training import epochs_done, make_data
from cross_learning.errors import UsageError, require
from cross_learning.files import write_json
from cross_learning.training.checkpoints import KEY
from cross_learning.training.dashboard import naming_events, run_logger
from cross_learning.training.feeds import Managed, ManagedFeed
from cross_learning.training.module import DomainModule
from cross_learning.training.new_domains import HELD_OUT, add_domains
from datamodules.errors import some
from datamodules.locks import locked

_CHANGE_NO_SCORE = ("data.batch_size", "data.num_workers", "data.cache_dir")


def validate(args: Sequence[str]) -> None:
    """Score a checkpoint on its validation samples."""
    _evaluate("validate", "val", args)


def test(args: Sequence[str]) -> None:
    """Score a checkpoint on its test samples."""
    _evaluate("test", "test", args)


def _add_options(parser: Any) -> None:
    runs.add_options(parser)
    parser.add_argument("--new_data", action="store_true", help="Score data that shares no sample with the run's.")


def _evaluate(command: str, stage: str, args: Sequence[str]) -> None:
    path, named = runs.locate(options := Options(command, args, _add_options))
    checkpoint, stored = runs.open_checkpoint(options, path)
    assert path is not None
    settings, run = options.settings, runs.run_of(path)
    require(not named or named.resolve() == run.resolve(), f"{path} is not of the run {named}. Leave --name out.")
    model, data = fitting.restore(settings, checkpoint), make_data(settings)
    networks = isinstance(model, DomainModule)
    model.new_data, changes = settings["new_data"], runs.changes(stored, settings)
    trainer = options.make_trainer(enable_progress_bar=printing.shows_bar(settings), enable_checkpointing=False)
    runs.say(*changes.values(), describe_devices(trainer))
    held_out: dict[str, float] = {}
    if (managed := networks and isinstance(data, Managed)) and stage == "test":
        data, held_out = _score_held_out(model, data, trainer.strategy.root_device)
        _prepare_other_data(model, data, stored.get("data", {}).get("init_args", {}))
    with ending_ranks(trainer):
        getattr(trainer, command)(model, datamodule=data, verbose=False)
    scores = printing.finite(trainer.callback_metrics)
    require(scores, f"This run has no {stage} samples. {f'Train with a --data.{stage}_fraction above 0.' * managed}")
    if not trainer.is_global_zero:
        return
    runs.say(*printing.describe_notes(data))
    shown = (model.history[-1] if model.history else {}) | model.domain_scores if networks else {}
    print(f"{printing.results_table(model, shown | scores, [stage])}\n\nCheckpoint: {path}")

    # Only the run's own samples give the run's scores. Fingerprints tell, or where there are none, the options.
    changed = [line for name, line in changes.items() if name.startswith("data.") and name not in _CHANGE_NO_SCORE]
    own = not (options.names("data") and (changed or "data" not in stored))
    own &= (settings | stored)["data"]["class_path"] == settings["data"]["class_path"]
    ids = data.sample_ids(stage) if managed else torch.empty(0)
    if managed and len(entry := checkpoint[KEY]["split"].get(stage, ())):
        adapted = own and len(checkpoint[KEY]["trained_on"]) > len(checkpoint[KEY]["split"]["train"])
        own = torch.equal(ids, entry) or (adapted and bool(torch.isin(entry, ids).all()))
    limit, file = settings["trainer"][f"limit_{stage}_batches"], run / "metrics.json"
    if not own or limit is not None:
        digest = hashlib.sha256(ids.numpy().tobytes() + repr((settings["data"], limit)).encode()).hexdigest()
        source = Path(str(settings["data"]["init_args"].get("root") or "data"))
        file = run / "scores" / f"{source.stem}_{digest[:8]}.json"
    try:
        _store_scores(file, stage, shown | scores | held_out)
        if file.parent == run and stage == "test" and settings["trainer"]["logger"] is not False:
            with naming_events(run):
                (logger := run_logger(run)).log_metrics(scores | held_out, step=epochs_done(checkpoint) - 1)
                logger.finalize("success")
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        print(f"Note: {run} is read-only, so the scores are not saved.")


def _store_scores(file: Path, stage: str, scores: dict[str, float]) -> None:
    """Replace one stage's scores in a file."""
    earlier, lost = {}, ""
    stale = (f"{stage}/", f"{HELD_OUT}/") if any(name.startswith(f"{HELD_OUT}/") for name in scores) else f"{stage}/"
    with locked(file.with_name(".metrics.lock")):  # not the run's own lock, since a run may be scored while it trains
        try:
            earlier = printing.finite(json.loads(file.read_bytes())) if file.exists() else {}
        except (ValueError, TypeError, AttributeError):
            lost = " (it was damaged, and now holds only these scores)"
        write_json(file, {name: value for name, value in earlier.items() if not name.startswith(stale)} | scores)
    print(f"Metrics: {file}{lost}")


def _score_held_out(model: DomainModule, data: Any, device: torch.device) -> tuple[Any, dict[str, float]]:
    """Print the scores of the domains that the run held out. Return the data that is left for `test`, and those."""
    data.adopt(model.spec, new_domains=True)
    if not data.domains_with_samples():  # so they are scored as any file of new domains is
        return data.held_out("test" if data.states_split() else "all"), {}
    if not (names := data.held_out_domains()):
        return data, {}
    (part := data.held_out("all")).adopt(model.spec, new_domains=True)
    unknown = set(part.domains_with_samples()).isdisjoint(model.spec.domains)
    all_samples = unknown and not data.states_split()
    count = len((part if all_samples else data.held_out("test")).sample_ids("test"))
    if not (count and model.has_centre):
        cause = "cannot be scored without a trained central network" if count else "has no test samples"
        runs.say(f"The held-out {some(names, 5)} {cause}.\n")
        return data, {}
    scores = model.to(device).score_held_out(data, all_samples)
    advice = " cross-learning adapt adds held-out domains." * unknown
    runs.say(printing.held_out_table(model, {"central" if unknown else "test": scores}))
    runs.say(f"Scored on {count:,} samples.{advice}\n")
    return data, scores


def _prepare_other_data(model: DomainModule, data: Any, stored_options: Mapping[str, Any]) -> None:
    """Let `test` score any labelled data: all of it if the run used none, and new domains by the central network."""
    known = set(model.spec.domains)
    if new := add_domains(model, data):
        runs.say(f"The central network serves the unknown domains {some(new, 5)}.")
    samples, used = torch.cat([*ManagedFeed(data).fingerprints().values()]), model.seen.trained_on
    if model.seen.split and not torch.isin(samples, torch.cat([used, model.seen.split["val"]])).any():
        model.new_data |= not known.intersection(data.domains_with_samples())  # so they are no edited training samples
        if "columns" in model.spec and stored_options.get("root") is None:  # a DataFrame, so no file has been edited
            model.new_data = True
        if not data.states_split() and data.hparams["test_fraction"] == stored_options.get("test_fraction"):
            data.use_all_for("test")
            runs.say(f"The run has used none of these samples, so all {len(data.sample_ids('test'))} are scored.")
    elif (shared := int(torch.isin(samples, used).sum())) and not len(data.sample_ids("test")):
        raise UsageError(
            f"The run trained on {shared:,} of these samples, and their split leaves none to test. Give a file of "
            "other samples."
        )
