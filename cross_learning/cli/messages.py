"""Word errors for a command line: jsonargparse's nested ones as one line, and options as flags."""

import difflib
import re

from lightning.pytorch import Trainer

from cross_learning.core.factories import arguments_of
from cross_learning.settings import classes_of

_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
_SECTIONS = ("model", "data")


def with_flags(message: str) -> str:
    """Turn the options that a message names in backticks into flags, such as `lr` into --model.lr."""
    sections = {"data": classes_of("data").values(), "trainer": [Trainer], "model": classes_of("model").values()}
    flags = {
        name: f"--{section}.{name}" for section, kinds in sections.items() for k in kinds for name in arguments_of(k)
    }
    return re.sub(r"`(\w+)`", lambda match: flags.get(match[1], match[0]), message)


def _did_you_mean(word: str, known: set[str]) -> str:
    close = difflib.get_close_matches(word.partition("=")[0].rpartition(".")[2].lstrip("-"), known, 1, 0.7)
    return f"Did you mean {close[0]}? " if close else ""


def one_line(message: str, command: str) -> str:
    """Keep the option's name and the innermost cause, and add where to look."""
    keys = re.findall(r'Parser key "([^"]+)"', message)
    section = keys[0] if keys else ""
    failed_class = re.search(r"given class_path '([^']+)':\s*(.*)", message)
    unknown = re.search(r"(?:[Oo]ption|[Kk]ey) '([\w.]+)'(?: is not)?|[Uu]nrecognized arguments: (\S+)", message)
    word = unknown[1] or unknown[2] if unknown else ""
    if section in _SECTIONS and failed_class and unknown:
        name = failed_class[1].rpartition(".")[2]
        own = set(arguments_of(classes_of(section).get(name, object)))
        others = [other for other, kind in classes_of(section).items() if word in arguments_of(kind)]
        hint = f"{others[0]} has. " if others else _did_you_mean(word, own)
        return f"{name} has no option {word!r}. {hint}See --{section}.help {name}."
    option = ".".join(keys)
    if expected := re.findall(r"Expected a (?:<class '([\w.]+)'>|typing\.Literal\[(.*?)\])", message):
        value = re.search(r"(?:Got|Given) value: (.*)", message)
        kinds = [values or _TYPES.get(kind, f"a {kind}") for kind, values in expected if kind != "NoneType"]
        allowed = ", or ".join(dict.fromkeys(kinds)) or "null"
        return f"{option} cannot be {value[1] if value else 'this'}. Give {allowed}."
    lines = [line.strip(" -") for line in message.splitlines() if line.strip()]
    noise = ("Given ", "Subtypes", "Does not validate")
    cause = next((line for line in lines if not line.endswith(":") and not line.startswith(noise)), lines[-1])
    known = {*arguments_of(Trainer), "ckpt_path", "config", "model", "data", "trainer", "name", "seeds", "output"}
    prefix = f"{option}: " if option else ""
    return f"{prefix}{cause.rstrip('.')}. {_did_you_mean(word, known)}See cross-learning {command} --help."
