"""The direction of imports, and what the public names promise."""

import ast
import graphlib
import inspect
import pkgutil
from pathlib import Path

import pytest

import cross_learning
from cross_learning import migrate
from tests.training.cluster.processes import finish, started

ROOT = Path(__file__).parents[2]
ABOVE_TRAINING = ("cross_learning.cli", "cross_learning.sweep", "cross_learning.estimators")
SHARED_OPTIONS = (
    "optimizer lr weight_decay scheduler clip accumulate weighting collapse_patience compile class_weights metric "
    "network backbone start_from task_networks target loss"
)


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (package + alias.name for alias in node.names)


def imports_of(folder):
    return [(file.name, name) for file in (ROOT / folder).rglob("*.py") for name in imported_by(file)]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("datamodules", ("cross_learning",)),
        (
            "cross_learning/core",
            ("lightning", "datamodules", "cross_learning.training", "cross_learning.structured", *ABOVE_TRAINING),
        ),
        ("cross_learning/training", ("datamodules", "cross_learning.structured", *ABOVE_TRAINING)),
        ("cross_learning/structured", ("datamodules", *ABOVE_TRAINING)),
        ("cross_learning/sweep", ("datamodules", "cross_learning.cli")),
        ("cross_learning/estimators", ("cross_learning.cli", "cross_learning.sweep", "cross_learning.export")),
        ("cross_learning/export", ("cross_learning.training", *ABOVE_TRAINING)),
    ],
)
def test_imports_go_one_way(folder, forbidden):
    found = list(imports_of(folder))
    assert found and [(file, name) for file, name in found if name.startswith(forbidden)] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports within functions and for types alone count too. A package does not depend on what merely lies in it."""
    files = [file for folder in ("cross_learning", "datamodules") for file in (ROOT / folder).rglob("*.py")]
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file for file in files}
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imported_by(file)} - {module}
        for module, file in modules.items()
    }
    assert "cross_learning.core.step" in graph["cross_learning.core.methods.base"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.slow
def test_help_needs_no_torch_and_the_parts_no_lightning():
    Path("check.py").write_text(
        "import sys\n"
        "from cross_learning.cli import main\n"
        "main(['--help'])\n"
        "assert 'torch' not in sys.modules\n"
        "from cross_learning import Method, Metric, Target, TaskNetworks\n"
        "import cross_learning.core.model\n"
        "assert 'lightning' not in sys.modules\n"
    )
    with started(("check.py", {})) as processes:
        assert "usage: cross-learning COMMAND" in finish(processes)


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("FunctionalCrossLearning", "epsilon distance dual_lr constraint_evaluation supervise_central warm_start"),
        ("ParametricCrossLearning", "epsilon"),
        ("FineTuning", "warm_start"),
        ("CrossLearning", "method epsilon"),
        *((name, "") for name in ("Consensus", "Agnostic", "SharedTrunk")),
    ],
)
def test_a_signature_shows_every_option(name, own):
    parameters = inspect.signature(getattr(cross_learning, name)).parameters
    assert list(parameters)[: len(own.split())] == own.split()
    assert set(SHARED_OPTIONS.split()) <= set(parameters) and "kwargs" not in parameters


@pytest.mark.parametrize(
    "path",
    [
        "constraints.distances.kl",
        "modules.baselines.Consensus",
        "modules.baselines.Agnostic",
        "modules.baselines.FineTuning",
        "modules.baselines.SharedTrunk",
        "modules.functional.FunctionalCrossLearning",
        "modules.parametric.ParametricCrossLearning",
        "modules.low_rank.LowRankStructuredPrediction",
        "modules.optimization.cosine",
        "networks.built_in.mlp",
        "saving.RunCheckpoints",
    ],
)
def test_a_stored_import_path_of_an_earlier_release_gives_todays_object(path):
    path = f"cross_learning.{path}"
    stored = {"trainer": {"callbacks": [{"class_path": path}]}}
    (callback,) = migrate.options(stored)["trainer"]["callbacks"]
    assert pkgutil.resolve_name(callback["class_path"]).__name__ == path.rpartition(".")[2]


@pytest.mark.parametrize(
    ("option", "value"), [("lr", -1), ("warm_start", 2), ("metric", "best"), ("target", "numbers")]
)
def test_python_names_the_argument_and_the_command_the_flag(option, value, refused):
    spec = {"domains": ["a"], "counts": [2], "input_shape": [1], "classes": ["x", "y"]}
    with pytest.raises(cross_learning.UsageError, match=f"`{option}`") as error:
        cross_learning.FunctionalCrossLearning(**{option: value}).build(spec)
    assert "--" not in str(error.value)
    line = refused(f"fit --model.{option} {value}")
    assert f"--model.{option}" in line and "`" not in line
