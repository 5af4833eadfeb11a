"""Read options from YAML within limits, since aliases can make it endless, and write a run's own."""

import re
from pathlib import Path
from typing import Any

import yaml

from cross_learning import migrate
from cross_learning.errors import UsageError, require
from cross_learning.files import write_text
from cross_learning.presets import presets
from cross_learning.settings import NAME_OPTIONS
from datamodules.readers import WESTERN
from datamodules.tables.text import read_text

_MAX_BYTES, _MAX_VALUES, _MAX_DEPTH = 2**20, 100_000, 32
_TEXT, _FLOAT, _NULL = (f"tag:yaml.org,2002:{kind}" for kind in ("str", "float", "null"))
_WITH_EXPONENT = re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9_]+)[eE][-+]?[0-9]+$")
# YAML that has been cut short is often still valid, and would repeat a run with defaults for the lost options.
_FIRST_LINE, _LAST_LINE = "# A run's options, down to the line that ends them.", "# End of the options."


class _Loader(yaml.SafeLoader):
    """Stops at a limit, keeps keys and names as text, reads inf under an epsilon, and refuses a repeated key."""

    def __init__(self, text: str, source: object, path: str) -> None:
        self._source, self._path, self._values, self._size = source, [path], 0, 0
        self._limit(len(text) <= _MAX_BYTES, "holds over 1 MiB")
        super().__init__(text)

    def _limit(self, kept: bool, what: str) -> None:
        if not kept:
            raise UsageError(f"{self._source} {what}, which is past the limit for options. Give only those to change.")

    def _count(self, node: Any, depth: int, aliased: bool) -> None:
        """Count a node, and if an alias repeats it, all within it. One that has not ended yet holds its own alias."""
        self._limit(depth <= _MAX_DEPTH + 1 and node.end_mark is not None, f"nests over {_MAX_DEPTH} levels deep")
        self._values, self._size = self._values + 1, self._size + len(node.value)
        self._limit(self._values <= _MAX_VALUES, f"holds over {_MAX_VALUES:,} values with its aliases written out")
        self._limit(self._size <= _MAX_BYTES, "holds over 1 MiB with its aliases written out")
        for item in node.value if aliased and node.id != "scalar" else ():
            for inner in item if node.id == "mapping" else [item]:
                self._count(inner, depth + 1, aliased)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._limit(len(self._path) <= _MAX_DEPTH + 1, f"nests over {_MAX_DEPTH} levels deep")
        self._path.append(index.value if isinstance(index, yaml.ScalarNode) else "")
        aliased = self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        path = ".".join(key for key in self._path if key not in ("", "init_args"))
        self._path.pop()
        self._count(node, len(self._path), aliased)
        if node.id != "scalar" or node.value == "<<":
            return node
        if parent is not None and index is None:  # a key
            node.tag, keys = _TEXT, parent.__dict__.setdefault("keys", set())
            if node.value in keys:
                raise yaml.MarkedYAMLError(problem=f"the key {node.value!r} is repeated", problem_mark=node.start_mark)
            keys.add(node.value)
        elif path.startswith("data.") and path[5:] in NAME_OPTIONS and (node.tag != _NULL or parent.id == "sequence"):
            node.tag = _TEXT
        elif "epsilon" in path and node.value.lower() in ("inf", "infinity"):
            node.tag, node.value = _FLOAT, ".inf"
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes a text such as 1e-3."""


for _kind in (_Loader, _Dumper):  # to PyYAML 1e-3 is a text and to jsonargparse a number; here it is one unless quoted
    _kind.add_implicit_resolver(_FLOAT, _WITH_EXPONENT, list("-+.0123456789"))


def as_yaml(options: Any) -> str:
    """Options as YAML from which they come back with their types."""
    return yaml.dump(options, Dumper=_Dumper, sort_keys=False)


def check_limits(text: str) -> None:
    """Refuse YAML that is past a limit. Errors of syntax raise YAML's own."""
    _Loader(text, "The value", "").get_single_node()


def read_yaml(text: str, source: object, path: str = "") -> Any:
    """Read the options that lie at a dotted `path`. Errors name the `source`."""
    try:
        return _Loader(text, source, path).get_single_data()
    except UsageError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # the latter for a date or a number that cannot be
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "it is not YAML"
        raise UsageError(f"{source}{f', line {mark.line + 1}' if mark else ''}: {problem}. Correct it.") from error


def read_config(name: str, section: str = "") -> dict[str, Any]:
    """Read a YAML file, or the preset of that name. The file may hold just one `section`."""
    path = Path(name) if Path(name).is_file() else presets().get(name)
    if path is None:
        raise UsageError(f"--config {name} is neither a file nor a preset. The presets are {', '.join(presets())}.")
    require(path.stat().st_size <= _MAX_BYTES, f"{path} holds over 1 MiB, which is past the limit. Shorten it.")
    text = read_text(path, WESTERN)
    require(
        _LAST_LINE in text or not text.startswith(_FIRST_LINE),
        f"{path} has lost its end. Copy it again, or delete its first line if you shortened it.",
    )
    config = read_yaml(text, path, section)
    require(isinstance(config, dict), f"{path} holds no options. Give it sections such as model: and data:.")
    config = {section: config} if section else config
    require(isinstance(config.get("sweep") or {}, dict), f"{path}: sweep must be a section, with keys like seeds.")
    return migrate.options(config)


def write_config(path: Path, settings: dict[str, Any]) -> None:
    """Save the options that repeat a run."""
    kept = {key: settings[key] for key in ("seed_everything", "model", "data", "trainer")}
    write_text(path, f"{_FIRST_LINE}\n{as_yaml(kept)}{_LAST_LINE}\n")
