"""Find and read presets and YAML files, and write a run's own."""

import re
from pathlib import Path
from typing import Any

import yaml

from cross_learning.cli.names_as_text import mark_as_text
from cross_learning.cli.yaml_limits import MAX_BYTES, check_yaml, past_limit
from cross_learning.errors import UsageError, require
from cross_learning.files import write_text
from cross_learning.presets import presets
from datamodules.readers import WESTERN
from datamodules.tables.text import read_text

_INFINITY = re.compile(r"(?<![\w.\"'-])(?:inf|infinity)(?![\w\"']|\s*:)", re.IGNORECASE)
_WITH_EXPONENT = re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9_]+)[eE][-+]?[0-9]+$")
# YAML that has been cut short is often still valid, and would repeat a run with defaults for the lost options.
_FIRST_LINE, _LAST_LINE = "# A run's options, down to the line that ends them.", "# End of the options."
_SAVED_BY_FIRST_RELEASE = (
    {"batch_size", "split_seed", "test_fraction", "val_fraction", "train_per_class", "val_per_class", "draw"},
    {"format", "user_column", "item_column", "rating_column", "decimal", "encoding", "split_seed", "halvings"},
)


def spell_infinity(text: str) -> str:
    """Rewrite inf as YAML's .inf."""
    return _INFINITY.sub(".inf", text)


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML's loaders silently drop the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes a text such as 1e-3."""


# To PyYAML 1e-3 is a text and to jsonargparse a number. Here it is a number unless quoted.
for _kind in (_StrictLoader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", _WITH_EXPONENT, list("-+.0123456789"))


def as_yaml(options: Any) -> str:
    """Options as YAML from which they come back with their types."""
    return yaml.dump(options, Dumper=_Dumper, sort_keys=False)


def _read_infinity(value: Any, key: str = "") -> Any:
    """Turn the text inf, which YAML takes for a string, into a number anywhere under an epsilon option."""
    if isinstance(value, dict):
        return {str(name): _read_infinity(item, key if "epsilon" in key else str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_read_infinity(item, key) for item in value]
    return float("inf") if "epsilon" in key and isinstance(value, str) and _INFINITY.fullmatch(value) else value


def keep_first_reader(data: Any) -> None:
    """Give `reader: 1` to a data section that was saved without one, and so has all its other options written out."""
    options = data.get("init_args") if isinstance(data, dict) else None
    if isinstance(options, dict) and any(saved <= options.keys() for saved in _SAVED_BY_FIRST_RELEASE):
        options.setdefault("reader", 1)


def write_config(path: Path, settings: dict[str, Any]) -> None:
    """Save the options that repeat a run."""
    kept = {key: settings[key] for key in ("seed_everything", "model", "data", "trainer")}
    write_text(path, f"{_FIRST_LINE}\n{as_yaml(kept)}{_LAST_LINE}\n")


def read_config(name: str, section: str = "") -> dict[str, Any]:
    """Read a YAML file, or the preset of that name. It may hold just one `section`."""
    path = Path(name) if Path(name).is_file() else presets().get(name)
    if path is None:
        raise UsageError(f"--config {name} is neither a file nor a preset. The presets are {', '.join(presets())}.")
    if path.stat().st_size > MAX_BYTES:
        raise past_limit(path, "holds over 1 MiB")
    check_yaml(text := read_text(path, WESTERN), path)
    require(
        _LAST_LINE in text or not text.startswith(_FIRST_LINE),
        f"{path} has lost its end. Copy it again, or delete its first line if you shortened it.",
    )
    try:
        loader = _StrictLoader(text)
        mark_as_text(document := loader.get_single_node(), section)
        config: Any = document and loader.construct_document(document)
    except (yaml.YAMLError, ValueError) as error:  # the latter for a date or a number that cannot be
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "it is not YAML"
        raise UsageError(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem}. Correct the file.") from error
    require(isinstance(config, dict), f"{path} holds no options. Give it sections such as model: and data:.")
    for name in ("model", "data", "trainer", "sweep"):
        if config.get(name, {}) is None:
            del config[name]
    require(isinstance(config.get("sweep", {}), dict), f"{path}: sweep must be a section, with keys like seeds.")
    keep_first_reader(config if section == "data" else config.get("data"))
    return _read_infinity(config)
