"""From a command line to settings. Lightning's parser checks their types and fills in the defaults."""

import argparse
import contextlib
import csv
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse
import yaml
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from cross_learning import fitting
from cross_learning.cli.config_files import as_yaml, check_limits, read_config, read_yaml
from cross_learning.cli.devices import chosen_devices
from cross_learning.cli.messages import one_line
from cross_learning.core.factories import arguments_of
from cross_learning.errors import UsageError, require
from cross_learning.fitting import Settings
from cross_learning.presets import presets
from cross_learning.settings import NAME_OPTIONS, class_of, classes_of, resolve_settings

_SECTIONS = ("model", "data")
# jsonargparse imports every class_path that it meets, whatever the option's type, and would fail on built-in names
# such as mlp. So within the model's and the data's options the key is renamed while the parser runs.
_MASK = "masked_path"
_MODE = "limited_yaml"


def _load(text: str) -> Any:
    """jsonargparse reads typed values as YAML, and also texts within a config and the files that they name."""
    check_limits(text)
    return jsonargparse.get_loader("yaml")(text)


jsonargparse.set_loader(_MODE, _load, (yaml.YAMLError,))
jsonargparse.set_dumper(_MODE, as_yaml)


class PlainParser(argparse.ArgumentParser):
    """For commands that need no Trainer."""

    def __init__(self, command: Callable[..., None]) -> None:
        super().__init__(prog=f"cross-learning {command.__name__}", description=command.__doc__)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def names_in(text: str) -> list[str]:
    """Read a or [a,b]. A name with a comma goes in quotes."""
    if not (text.startswith("[") and text.endswith("]")):
        return [text]
    quote = "'" if re.search(r"[\[,]\s*'", text) else '"'
    return [name.strip() for name in next(csv.reader([text[1:-1]], quotechar=quote, skipinitialspace=True)) if name]


def _typed_value(section: str, option: str, text: str) -> Any:
    """What the parser could not read by the option's type alone. The rest stays text for it."""
    if section == "data" and option in NAME_OPTIONS and text != "null":
        return names_in(text) if text.startswith("[") and text.endswith("]") else text
    if option == "epsilon" and text.lstrip().startswith("{"):  # whose keys may be any names, as in {a b:1}
        text = re.sub(r"(?<=[{,])\s*([^\s\"'{},:\[\]][^{},:\[\]]*?)\s*:\s*", lambda k: f"{json.dumps(k[1])}: ", text)
    with contextlib.suppress(yaml.YAMLError):
        check_limits(text)
    structured = text == "null" or text.lstrip().startswith("{") or "class_path" in text or "." in option
    return read_yaml(text, f"--{section}.{option}", option) if structured or option == "epsilon" else text


class Options:
    """A command's options. Later layers win: the defaults, a checkpoint's, config files in their order, what is typed.

    Attributes:
        flags: The typed ones.
        layers: Those of the config files, and then the typed ones of the model and the data.
        settings: The result of the last `resolve`.
    """

    def __init__(self, command: str, args: Sequence[str], extend: Callable[[Any], None] | None = None) -> None:
        self._command, self._parser, self._others = command, _parser(command), list[str]()
        self.flags: list[str] = []
        self.settings: Settings = {}
        self._configs: list[tuple[str, str]] = []
        if extend is not None:
            extend(self._parser)
        classes: Settings = {}
        typed: Settings = {section: {} for section in _SECTIONS}
        words = iter(args)
        for word in words:
            flag, joined, value = word.partition("=")
            self.flags += [flag] * flag.startswith("--")
            match = re.fullmatch(r"-c|--config|--(model|data)(?:\.init_args)?(?:\.(?!help\b)([^+]+))?", flag)
            if match is None:
                self._others.append(word)
                continue
            require((value := value if joined else next(words, None)) is not None, f"{flag} needs a value.")  # type: ignore[assignment]
            section, option = match[1] or "", match[2] or "class_path"
            if option != "class_path":
                typed[section].pop(option, None)
                typed[section][option] = _typed_value(section, option, value)
            elif not section or value.endswith((".yaml", ".yml")):
                self._configs.append((value, section))
            else:
                classes[section] = read_yaml(value, flag, section)
        self._typed = [classes, typed]
        self.layers = self._read_layers({})

    def _read_layers(self, instead: dict[str, str]) -> list[Settings]:
        configs = [read_config(instead.get(name, name), section) for name, section in self._configs]
        for config in configs:
            sweep = config.pop("sweep", None) or {}
            config |= sweep if self._command == "sweep" else {}
        return [*configs, *self._typed]

    def names(self, section: str) -> bool:
        """Whether the user said anything about the model or the data."""
        return any(layer.get(section) for layer in self.layers)

    def refuse(self, pattern: str, remedy: str = "Leave it out.") -> None:
        """Refuse the typed flags that match, since they would have no effect."""
        for flag in filter(re.compile(pattern).fullmatch, self.flags):
            raise UsageError(f"{flag} has no effect on this {self._command}. {remedy}")

    def outside_sections(self) -> Settings:
        """The options other than the model's and the data's, whose classes a checkpoint may yet decide."""
        layers = [{key: value for key, value in layer.items() if key not in _SECTIONS} for layer in self.layers]
        return self._parse(resolve_settings(layers), [word for word in self._others if not word.endswith("+")])

    def resolve(self, *under: Settings, default_model: bool = True) -> Settings:
        """Set and return the settings, with some layers under the user's. Answer --print_config."""
        merged = resolve_settings([*under, *self.layers], default_model)
        instead = {"finetune": "finetune_text"} if merged["data"]["init_args"].get("text") else {}
        instead |= {"movielens": "top_n"} if merged["model"]["init_args"].get("objective") == "top_n" else {}
        if any(name in instead for name, _ in self._configs):  # a preset that has a variant for these options
            merged = resolve_settings([*under, *self._read_layers(instead)], default_model)
        self.settings = self._parse(merged, self._others)
        if "--print_config" in self._others:
            print(as_yaml(self.settings))
            raise SystemExit(0)
        return self.settings

    def _parse(self, merged: Settings, others: list[str]) -> Settings:
        for section in _SECTIONS:
            options = merged[section]["init_args"]
            known = arguments_of(class_of(section, merged[section]["class_path"]))
            for name in NAME_OPTIONS & known.keys() & options.keys():
                if isinstance(options[name], str) and re.match(r"[\w.]*(Sequence|list)\[", str(known[name].annotation)):
                    options[name] = [options[name]]
            merged[section]["init_args"] = read_yaml(as_yaml(options).replace("class_path", _MASK), section)
        try:
            args = ["--config", as_yaml(merged), *(word for word in others if word != "--print_config")]
            self._parsed = self._parser.parse_args(args)
        except argparse.ArgumentError as error:
            raise UsageError(one_line(str(error).replace(_MASK, "class_path"), self._command)) from error
        self._parsed.pop("config", None)
        return yaml.safe_load(self._parser.dump(self._parsed, skip_unset=False).replace(_MASK, "class_path"))

    def make_trainer(self, callbacks: Sequence[Any] = (), loggers: Sequence[Any] = (), **overrides: Any) -> Trainer:
        """A Trainer with these options, on the devices that suit them."""
        trainer_only = self._parsed.clone()
        trainer_only["model"] = trainer_only["data"] = None
        options = self._parser.instantiate(trainer_only)["trainer"].as_dict() | overrides
        ranks_items = "objective" in self.settings["model"]["init_args"]
        options |= chosen_devices(options, all_devices="--trainer.devices" in self.flags, float64=ranks_items)
        return fitting.make_trainer(options, callbacks, loggers)


def root_of(settings: Settings) -> Path:
    """The folder that holds the runs."""
    return Path(settings["trainer"]["default_root_dir"] or ".")


def _parser(command: str) -> LightningArgumentParser:
    parser = LightningArgumentParser(
        prog=f"cross-learning {command}",
        description=f"--config takes a YAML file or a preset: {', '.join(presets())}. For a class's options see "
        "--model.help FunctionalCrossLearning or --data.help DomainFolderDataModule.",
        exit_on_error=False,
        parser_mode=_MODE,
    )
    parser.add_argument("-c", "--config", action=jsonargparse.ActionConfigFile, help="A YAML file or a preset.")
    parser.add_argument("--seed_everything", type=bool | int, default=0, help="The seed, or true to draw one.")
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults({f"trainer.{name}": value for name, value in fitting.TRAINER_DEFAULTS.items()})
    for section, base in zip(_SECTIONS, list[Any]((LightningModule, LightningDataModule)), strict=True):
        classes_of(section)  # which imports them, so that --help knows them by name
        parser.add_lightning_class_args(base, section, subclass_mode=True)
    return parser
