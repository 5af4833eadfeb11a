"""Reduce jsonargparse's nested errors to one line."""

import difflib
import inspect
import re

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

import cross_learning
import datamodules

_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text", "NoneType": "null"}
_CLASSES = {"model": (cross_learning, LightningModule), "data": (datamodules, LightningDataModule)}


def options_of(kind: type) -> set[str]:
    """The names that a class's constructor takes, through `**kwargs` too."""
    names: set[str] = set()
    for base in kind.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            names |= {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return names


def _classes(section: str) -> dict[str, type]:
    package, base = _CLASSES[section]
    found = {name: getattr(package, name) for name in package.__all__}
    return {name: kind for name, kind in found.items() if isinstance(kind, type) and issubclass(kind, base)}


def _guess(word: str, known: set[str]) -> str:
    close = difflib.get_close_matches(word.partition("=")[0].rpartition(".")[2].lstrip("-"), known, 1, 0.7)
    return f"Did you mean {close[0]}? " if close else ""


def one_line(message: str, command: str) -> str:
    """Keep the option's name and the innermost cause, and add where to look."""
    keys = re.findall(r'Parser key "([^"]+)"', message)
    section, owner = keys[0] if keys else "", re.search(r"given class_path '([^']+)':\s*(.*)", message)
    unknown = re.search(r"(?:[Oo]ption|[Kk]ey) '([\w.]+)'(?: is not)?|[Uu]nrecognized arguments: (\S+)", message)
    word = unknown[1] or unknown[2] if unknown else ""
    if section in _CLASSES and owner and unknown:
        name = owner[1].rpartition(".")[2]
        own = options_of(_classes(section).get(name, object))
        takers = [other for other, kind in _classes(section).items() if word in options_of(kind)]
        hint = f"{takers[0]} has. " if takers else _guess(word, own)
        return f"{name} has no option {word!r}. {hint}See --{section}.help {name}."
    if keys == [section] and section in _CLASSES:
        given = re.findall(r"(?:import path string: |class_path ')([\w.]+)", message) or ["this"]
        cause = f" ({owner[2]})" if owner else ""
        choices = ", ".join(_classes(section))
        return f"Cannot use {given[0]} as the {section}{cause}. Give one of {choices}, or an import path."
    option = ".".join(keys)
    if expected := re.findall(r"Expected a (?:<class '([\w.]+)'>|typing\.Literal\[(.*?)\])", message):
        value = re.search(r"(?:Got|Given) value: (.*)", message)
        kinds = [values or _TYPES.get(kind, f"a {kind}") for kind, values in expected if kind != "NoneType"]
        return (
            f"{option} cannot be {value[1] if value else 'this'}. Give {', or '.join(dict.fromkeys(kinds)) or 'null'}."
        )
    lines = [line.strip(" -") for line in message.splitlines() if line.strip()]
    noise = ("Given ", "Subtypes", "Does not validate")
    cause = next((line for line in lines if not line.endswith(":") and not line.startswith(noise)), lines[-1])
    known = options_of(Trainer) | {"ckpt_path", "config", "model", "data", "trainer", "name", "seeds", "output"}
    return (
        f"{option}{': ' * bool(option)}{cause.rstrip('.')}. {_guess(word, known)}See cross-learning {command} --help."
    )
