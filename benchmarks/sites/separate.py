"""Our table network, one for each site, trained on that site's rows alone.

`--model Agnostic --model.network table` runs the sites one after another, which would take hours for hundreds of them,
so here they run as one vectorised batch. Only the unsupervised encoding of the inputs is shared.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, vmap

from benchmarks.sites.case import Case
from cross_learning.core.networks.table import TableNetwork
from cross_learning.core.targets import make_target
from datamodules import TableDataModule

STEPS, CHECK_EVERY, PATIENCE, BATCH = 600, 5, 12, 64
ENOUGH_TO_STOP_ALONE = 20
"""A site with this many validation rows keeps its own best step. The others keep the best step of all together."""


def _by_site(loader: object, sites: int, mean: Tensor, std: Tensor) -> dict[str, Tensor]:
    """A loader's rows as (sites, most rows, ...), with a mask of the real ones."""
    batches = list(loader)
    rows = {key: torch.cat([batch[key] for batch in batches]) for key in ("inputs", "targets", "indices", "domains")}
    real = torch.cat([batch["weights"] for batch in batches]) > 0
    rows |= {"inputs": (rows["inputs"] - mean) / std, "real": real}
    members = [(real & (rows["domains"] == site)).nonzero()[:, 0] for site in range(sites)]
    return {
        key: torch.nn.utils.rnn.pad_sequence([values[own] for own in members], batch_first=True)
        for key, values in rows.items()
    }


def fit_and_predict(case: Case, file: Path) -> tuple[np.ndarray, np.ndarray]:
    """Predictions for the validation and the test rows. `file` holds the case's rows."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data = TableDataModule(file, "task", task="classification" if case.classes else "regression", split="split")
    spec, sites = data.spec, len(data.spec["domains"])
    train, val, test = (
        _by_site(loader, sites, torch.tensor(spec["input_mean"]), torch.tensor(spec["input_std"]))
        for loader in (data.constraint_dataloader(), data.val_dataloader(), data.test_dataloader())
    )
    target = make_target(spec, None, None, None)
    network = TableNetwork(spec["input_shape"], target.num_outputs, spec)
    network.calibrate(train["inputs"][train["real"]])
    names = {parameter: name for name, parameter in network.named_parameters()}
    weights = {name: p.detach().expand(sites, *p.shape).clone().requires_grad_() for p, name in names.items()}
    groups = [
        group | {"params": [weights[names[p]] for p in group["params"]], "lr": 1e-3 * group["lr_factor"]}
        for group in network.parameter_groups()
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    run = vmap(lambda own, inputs: functional_call(network, own, inputs), randomness="different")

    def losses(outputs: Tensor, targets: Tensor) -> Tensor:
        return target.loss(outputs.flatten(0, 1), targets.flatten(0, 1)).view(sites, -1)

    counts, alone = train["real"].sum(1, keepdim=True), val["real"].sum(1) >= ENOUGH_TO_STOP_ALONE
    records, improved_at = torch.full((sites,), torch.inf), 0
    kept = [torch.zeros(*rows["real"].shape, target.num_outputs) for rows in (val, test)]
    for step in range(1, STEPS + 1):
        draws = torch.rand(sites, min(BATCH, int(counts.float().mean().ceil())))
        drawn = torch.arange(sites)[:, None], (draws * counts).long()
        network.train()
        losses(run(weights, train["inputs"][drawn]), train["targets"][drawn]).mean(1).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % CHECK_EVERY:
            continue
        network.eval()
        with torch.no_grad():
            outputs = [run(weights, rows["inputs"]) for rows in (val, test)]
        own = (losses(outputs[0], val["targets"]) * val["real"]).sum(1)
        better = (scores := own.where(alone, own[~alone].sum())) < records
        records = torch.minimum(scores, records)
        for best, now in zip(kept, outputs, strict=True):
            best[better] = now[better]
        improved_at = step if better.any() else improved_at
        if step - improved_at > PATIENCE * CHECK_EVERY:
            break

    def in_file_order(outputs: Tensor, rows: dict[str, Tensor]) -> np.ndarray:
        outputs = outputs[rows["real"]][rows["indices"][rows["real"]].argsort()].double()
        if not case.classes:
            return outputs[:, 0].numpy()
        return outputs.softmax(1)[:, [spec["classes"].index(str(name)) for name in case.classes]].numpy()

    return in_file_order(kept[0], val), in_file_order(kept[1], test)
