"""A linear centre beside statsmodels on sleepstudy and radon, and beside lme4's published fit of grouseticks.

sleepstudy.csv is lme4's, with Subject as `task`, `Days`, and Reaction as `target`. For grouseticks lme4 fits
TICKS ~ YEAR + cHEIGHT + (1 | LOCATION) + (1 | BROOD) + (1 | INDEX) by Laplace's approximation. The last term is a
lognormal overdispersion, where ours is a gamma.
"""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

from benchmarks.sites import markdown, sets
from benchmarks.sites.case import Case
from benchmarks.sites.files import Job, Result, Results
from benchmarks.sites.methods import fit_ours, predict_ours

PLAN = [(name, 1, ("ours",)) for name in ("sleepstudy", "radon", "grouse_ticks")]
FORMULAS = {"sleepstudy": ["Days"], "radon": ["floor", "uranium"]}  # the first varies within a site
LME4 = {"YEAR96": 1.1804, "YEAR97": -0.9787, "HEIGHT, per deviation": -0.8543, "LOCATION, variance": 0.2796}
LME4 |= {"BROOD, variance": 0.5625, "INDEX, variance": 0.2932}
LINEAR = {"model_options": {"network": "linear"}}


def _numbers(case: Case, names: list[str]) -> Result:
    model, rows = fit_ours(case, **LINEAR), case.rows
    peer = smf.mixedlm(f"target ~ {' + '.join(names)}", rows, groups="task", re_formula=names[0]).fit(method="powell")
    probes = pd.DataFrame(np.eye(len(names) + 1)[:, 1:], columns=names)  # at 0, and at 1 in each input
    sites = list(peer.random_effects)
    centre, *own = (predict_ours(model, case, probes.assign(task=site)) for site in ["unknown", *sites])
    effects = np.array(own)[:, :2] - centre[:2]
    effects[:, 1] -= effects[:, 0]
    layer, x, unit = model.module_.tasks.layer, rows[names[0]], rows["target"].var(ddof=0)
    to_raw = np.array([[1, -x.mean() / x.std(ddof=0)], [0, 1 / x.std(ddof=0)]])
    covariance = unit * to_raw @ layer.prior.numpy() @ to_raw.T
    ours = [centre[0], *(centre[1:] - centre[0]), *covariance.diagonal(), unit * layer.dispersion.item()]
    theirs = [*peer.fe_params, *np.diag(peer.cov_re), peer.scale]
    labels = ["Intercept", *names, "Level, variance", "Slope, variance", "Noise, variance"]
    levels = np.array([peer.random_effects[site].iloc[0] for site in sites])
    gap = {"Sites' levels, largest gap and deviation": (np.abs(effects[:, 0] - levels).max(), levels.std())}
    return dict(zip(labels, zip(ours, theirs, strict=True), strict=True)) | gap


def _ticks(rows: pd.DataFrame) -> Result:
    height = (rows["HEIGHT"] - rows["HEIGHT"].mean()) / rows["HEIGHT"].std()
    case = Case(rows.assign(HEIGHT=height, YEAR="y" + rows["YEAR"].astype(str)), "counts")
    model = fit_ours(case, ["BROOD"], **LINEAR)
    probes = pd.DataFrame({"YEAR": ["y95", "y96", "y97", "y95"], "HEIGHT": [0, 0, 0, 1], "task": "new", "BROOD": "new"})
    logs, module = np.log(predict_ours(model, case, probes)), model.module_
    layer, centre = module.tasks.layer, module.central
    site = layer.variances[0, 0, 0].item() * (len(layer.counts) - 2) / len(layer.counts)  # with its slopes
    brood = module.method.state_dict()["shared"][centre.features.blocks[1 + len(centre.columns.numeric)]].item()
    ours = [*(logs[1:] - logs[0]), site, 4 * brood, np.log1p(layer.dispersion.item())]  # a flag is 0 or 2
    return {label: (own, theirs) for own, (label, theirs) in zip(ours, LME4.items(), strict=True)}


def run(job: Job) -> Result:
    rows = sets.load(job.data, job.name).rows.assign(split="train")
    found = _numbers(Case(rows), FORMULAS[job.name]) if job.name in FORMULAS else _ticks(rows)
    return {"figures": {label: list(map(float, pair)) for label, pair in found.items()}}


def report(results: Results) -> list[str]:
    figures = [(name, *pair) for name, own in results.items() for pair in own[1]["ours"]["figures"].items()]
    rows = [[name, label, *(f"{value:.4g}" for value in pair)] for name, label, pair in figures]
    return [markdown.table("With `network` linear.", ["Set", "Figure", "Ours", "statsmodels or lme4"], rows)]
