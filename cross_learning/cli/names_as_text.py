"""Keep the names in options as they were typed. YAML would make 8 of 010, and false of no."""

import contextlib
import json
import re
from typing import Any

import yaml

_LISTS = ("ignore", "categorical", "numeric", "missing", "hold_out", "text")
_SINGLE = ("domain", "target", "group", "split", "time", "user_column", "item_column", "rating_column", "time_column")
_NOTHING = ("null", "~", "")
_TEXT = "tag:yaml.org,2002:str"


def typed_as_text(flag: str, value: str) -> str:
    """Rewrite a typed option's value with its names in quotes."""
    if "epsilon" in flag and value.lstrip().startswith("{"):
        return re.sub(
            r"(?<=[{,])\s*([^\s\"'{},:\[\]][^{},:\[\]]*?)\s*:\s*", lambda key: f"{json.dumps(key[1])}: ", value
        )
    option = re.fullmatch(r"--data(?:\.init_args)?\.(\w+)\+?", flag)
    if not option or value == "null" or option[1] not in (*_LISTS, "target"):
        return value
    if not (value.startswith("[") and value.endswith("]")):
        return json.dumps([value]) if option[1] in _LISTS else value
    if "'" in value or '"' in value:
        with contextlib.suppress(yaml.YAMLError):
            return json.dumps(yaml.load(value, yaml.BaseLoader), ensure_ascii=False)
    return json.dumps([name.strip() for name in value[1:-1].split(",") if name.strip()], ensure_ascii=False)


def holds_names(flag: str) -> bool:
    """Whether a flag takes a list of names."""
    return bool(re.fullmatch(rf"--data(\.init_args)?\.({'|'.join(_LISTS)}|target)\+?", flag))


def mark_as_text(node: Any, section: str, seen: set[int] | None = None) -> None:
    """Mark the names in a parsed YAML file as text: the data's columns, and the domains under epsilon."""
    seen = set() if seen is None else seen
    if not isinstance(node, yaml.MappingNode) or id(node) in seen:
        return
    seen.add(id(node))
    for i, (key, value) in enumerate(node.value):
        if not isinstance(key, yaml.ScalarNode):
            continue
        if "epsilon" in section and key.value != "<<":
            key.tag = _TEXT
        if section == "data" and key.value in (*_LISTS, *_SINGLE):
            if isinstance(value, yaml.ScalarNode) and value.value not in _NOTHING:
                value.tag = _TEXT
                if key.value in _LISTS:
                    node.value[i] = (key, yaml.SequenceNode("tag:yaml.org,2002:seq", [value]))
            for name in value.value if isinstance(value, yaml.SequenceNode) else ():
                name.tag = _TEXT if isinstance(name, yaml.ScalarNode) else name.tag
        mark_as_text(value, section if key.value == "init_args" else key.value, seen)
