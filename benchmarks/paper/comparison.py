"""The paper's four methods under the `office_home` preset, beside a consensus with matched steps and our defaults."""

from benchmarks.paper.runs import PRESET, Result, Run, Runner, from_preset

Setting = tuple[str, float | None]  # a method and its epsilon
RECIPE_LR = 0.0001  # from the short runs


def settings(domains: int) -> dict[Setting, tuple[str, dict]]:
    """Each setting's class and options."""
    stated, grids = PRESET["model"]["init_args"], PRESET["sweep"]["epsilons"]
    recipe = {"network": stated["network"], "metric": stated["metric"], "lr": RECIPE_LR}
    found: dict[Setting, tuple[str, dict]] = {
        ("consensus", None): ("Consensus", from_preset("Consensus", weighting="sample")),
        ("agnostic", None): ("Agnostic", from_preset("Agnostic")),
        # The gradient of the paper's objective, the sum of the domains' mean losses, if all networks were one.
        ("consensus, matched steps", None): ("Consensus", from_preset("Consensus", lr=domains * stated["lr"])),
        ("our recipe", None): ("FunctionalCrossLearning", recipe),
        ("consensus with our optimizer", None): ("Consensus", recipe),
    }
    for method, kind in (("functional", "FunctionalCrossLearning"), ("parametric", "ParametricCrossLearning")):
        found |= {(method, epsilon): (kind, from_preset(kind, epsilon=epsilon)) for epsilon in grids[method]}
    return found


def title(setting: Setting) -> str:
    """A setting's name in the table and on the command line."""
    return setting[0] if setting[1] is None else f"{setting[0]} {setting[1]:g}"


def compare(runner: Runner, seeds: int, only: list[str] | None) -> dict[Setting, list[Result]]:
    """Each setting's result for every seed. All have the same split."""
    wanted, epochs = settings(runner.count_domains()), PRESET["trainer"]["max_epochs"]
    titles = {title(setting): setting for setting in wanted}
    if unknown := [name for name in only or [] if name not in titles]:
        raise SystemExit(f"error: there is no setting {unknown[0]!r}. Give some of {list(titles)}.")
    chosen = [titles[name] for name in only or titles]
    names = {(setting, seed): f"{title(setting)}, seed {seed}" for seed in range(seeds) for setting in chosen}
    results = runner.results({name: Run(*wanted[setting], epochs, seed) for (setting, seed), name in names.items()})
    return {
        setting: [results[names[setting, seed]] for seed in range(seeds)] for setting in wanted if setting in chosen
    }
