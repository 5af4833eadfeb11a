"""The paper's four methods under the `office_home` preset, beside a consensus with matched steps and our defaults."""

from benchmarks.paper.runs import PRESET, Result, Run, Runner, from_preset

Setting = tuple[str, float | None]  # a method and its epsilon
RECIPE_LR = 0.0003  # from the short runs


def settings(domains: int, recipe_lr: float) -> dict[Setting, tuple[str, dict]]:
    """Each setting's class and options."""
    stated, grids = PRESET["model"]["init_args"], PRESET["sweep"]["epsilons"]
    recipe = {"network": stated["network"], "metric": stated["metric"], "lr": recipe_lr}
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


def compare(runner: Runner, seeds: int, recipe_lr: float = RECIPE_LR) -> dict[Setting, list[Result]]:
    """Each setting's result for every seed. All have the same split."""
    wanted, epochs = settings(runner.count_domains(), recipe_lr), PRESET["trainer"]["max_epochs"]
    results = runner.results(
        {(setting, seed): Run(*model, epochs, seed) for seed in range(seeds) for setting, model in wanted.items()}
    )
    return {setting: [results[setting, seed] for seed in range(seeds)] for setting in wanted}
