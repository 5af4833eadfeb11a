"""LightningCLI with presets, default classes, a checkpoint's stored options, and one-line errors."""

import argparse
import contextlib
import pkgutil
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse
import yaml
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from cross_learning.cli.config_files import as_yaml, read_config, spell_infinity
from cross_learning.cli.devices import chosen_devices
from cross_learning.cli.flags import classes_of
from cross_learning.cli.names_as_text import holds_names, typed_as_text
from cross_learning.cli.parser_errors import one_line
from cross_learning.cli.yaml_limits import PARSER_MODE, check_yaml
from cross_learning.core.methods.base import Method
from cross_learning.errors import UsageError, require
from cross_learning.presets import DEFAULT_EPOCHS, presets
from cross_learning.structured.module import LowRankStructuredPrediction
from cross_learning.training.launchers import check_world
from datamodules.tables.sources import is_table

jsonargparse.set_dumper(PARSER_MODE, as_yaml)

Settings = dict[str, Any]
_ANY_METHOD = "cross_learning.CrossLearning"
_TRAINER_DEFAULTS = {"default_root_dir": "runs", "num_sanity_val_steps": 0, "enable_model_summary": False}
# Lightning refuses these Trainer options under manual optimization. Each has its default and the model's equivalent.
_MODULE_OPTIONS = {"gradient_clip_val": (None, "clip"), "accumulate_grad_batches": (1, "accumulate")}
# jsonargparse imports every class_path that it meets, whatever the option's type and its own settings, and would fail
# on built-in names such as mlp. So within these options the key is renamed while the parser runs.
_FACTORIES = ("network", "optimizer", "scheduler", "distance", "method", "task_networks", "metric", "loss", "target")
_NESTED = "augment"  # its parts have parts of their own, at any depth
_MASK = "masked_path"


class PlainParser(argparse.ArgumentParser):
    """For commands that need no Trainer."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def _masked(value: Any, option: str = "") -> Any:
    nested = option == _NESTED
    if nested and isinstance(value, list):
        return [_masked(item, option) for item in value]
    if not isinstance(value, dict):
        return value
    masks = nested or option in _FACTORIES
    return {
        _MASK if key == "class_path" and masks else key: _masked(item, option if nested else key)
        for key, item in value.items()
    }


def _split_arguments(args: Sequence[str]) -> tuple[list[Settings], list[str]]:
    """Return the contents of the config files, and the typed options.

    --model and --data come first among those, since they decide which other options exist.
    """
    configs, classes, others = [], [], []
    rest = list(args)
    while rest:
        argument = rest.pop(0)
        flag, joined, value = argument.partition("=")
        flag = re.sub(r"^(--model|--data)\.class_path$", r"\1", flag)
        special = re.fullmatch(rf"--.*(epsilon.*|method_options|{_NESTED}|{'|'.join(_FACTORIES)})", flag)
        needs_rewriting = special or holds_names(flag)
        if not needs_rewriting and flag not in ("-c", "--config", "--model", "--data"):
            others.append(argument)
            continue
        require(joined or rest, f"{flag} needs a value.")
        value = value if joined else rest.pop(0)
        if flag in ("-c", "--config"):
            configs.append(read_config(value))
        elif needs_rewriting:
            check_yaml(value, flag)
            value = typed_as_text(flag, value)
            if flag.endswith(f".{_NESTED}") and re.fullmatch(r"\w+(\.\w+)+", value):
                value = f"{{class_path: {value}}}"  # so that its init_args can follow one by one
            value = value if flag.startswith("--data") else spell_infinity(value)
            others += [flag, value.replace("class_path", _MASK)]
        elif value.endswith((".yaml", ".yml")):
            configs.append({flag[2:]: read_config(value, flag[2:])})
        elif flag == "--model" and _is_method(value):
            others += ["--model.method", value]
        else:
            classes += [flag, value]
    # Only one class has the option `method`, so naming a method implies that class.
    if "--model.method" in others and "--model" not in classes:
        classes += ["--model", _ANY_METHOD]
    for config in configs:
        if options := _options_with_a_method(config.get("model")):
            config["model"] = {"class_path": _ANY_METHOD, "init_args": options}
    return configs, classes + others


def _options_with_a_method(model: Any) -> Settings | None:
    """The options of a config's model, if it names a method and no module."""
    if not isinstance(model, dict):
        return {"method": model} if _is_method(model) else None
    if "class_path" in model:
        return {"method": model} if _is_method(model["class_path"]) else None
    options = model.get("init_args", model)
    return options if isinstance(options, dict) and "method" in options else None


def _is_method(name: str) -> bool:
    with contextlib.suppress(ImportError, AttributeError, ValueError, TypeError):
        return issubclass(pkgutil.resolve_name(name), Method)
    return False


def _implied_data(configs: list[Settings], typed: list[str]) -> str:
    """The data class for when none is named: the last `root` or `manifest` that is given decides."""
    given = []
    for config in configs:
        if isinstance(data := config.get("data"), dict):
            options = data.get("init_args") or data
            given += [(key, str(options[key])) for key in ("manifest", "root") if options.get(key)]
    for argument, following in zip(typed, [*typed[1:], ""], strict=False):
        if match := re.fullmatch(r"--data(?:\.init_args)?\.(root|manifest)(?:=(.*))?", argument):
            given.append((match[1], match[2] or following))
    if not given:
        return "datamodules.RotatedDigitsDataModule"
    key, path = given[-1]
    root, listed = Path(path).expanduser(), any(option == "manifest" for option, _ in given)
    if key == "root" and is_table(root) and not (listed and root.is_dir()):
        return "datamodules.TableDataModule"
    if not listed and any(re.match(r"--data(\.init_args)?\.(domain|target)\b", argument) for argument in typed):
        return "datamodules.TableDataModule"
    return "datamodules.DomainFolderDataModule"


class Options(LightningCLI):
    """Parses a command's options into `settings`, and builds nothing until asked.

    Later layers win: the defaults, a checkpoint's stored options, config files in their order, and what is typed.
    """

    def __init__(
        self,
        command: str,
        args: Sequence[str],
        extend: Callable[[LightningArgumentParser], None] | None = None,
        before_checkpoint: bool = False,
    ) -> None:
        self._command, self._extend, self._before_checkpoint = command, extend, before_checkpoint
        self.subcommand = None
        classes_of("model")  # imports the built-in classes, so that the parser knows them by name
        self._configs, self._typed = _split_arguments(args)
        if _implied_data(self._configs, self._typed).endswith(".TableDataModule"):  # finetune suits either kind of data
            self._configs = [read_config("finetune_text") if c == read_config("finetune") else c for c in self._configs]
        for config in self._configs:
            sweep = config.pop("sweep", None) or {}
            config.update(sweep if command == "sweep" else {})
        super().__init__(
            LightningModule,
            LightningDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults=_TRAINER_DEFAULTS,
            parser_kwargs={
                "prog": f"cross-learning {command}",
                "description": f"--config takes a YAML file or a preset: {', '.join(presets())}. For a class's options "
                "see --model.help FunctionalCrossLearning or --data.help DomainFolderDataModule.",
                "exit_on_error": False,
                "parser_mode": PARSER_MODE,
            },
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            run=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._extend is not None:
            self._extend(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: object) -> None:
        if not self._before_checkpoint:
            self.parse({})
            self.print_if_asked()
            return
        # The checkpoint may decide the classes, and so which of the model's and the data's options exist.
        configs = [{k: v for k, v in config.items() if k not in ("model", "data")} for config in self._configs]
        typed, rest = [], list(self._typed)
        while rest:
            if not re.match(r"--(model|data)\b(?!\.help)", argument := rest.pop(0)):
                typed.append(argument)
            elif "=" not in argument:
                del rest[:1]
        self._parse({}, configs, typed)

    def names_class(self, section: str) -> bool:
        """Whether the user said anything about the model or the data."""
        typed = any(argument.startswith(f"--{section}") for argument in self._typed)
        return typed or any(section in config for config in self._configs)

    def named_model_options(self) -> set[str]:
        """The model's options that were typed or stand in a config. Naming its class counts as class_path."""
        typed = (re.fullmatch(r"--model(?:\.init_args)?(?:\.(\w+).*|=.*)?", argument) for argument in self._typed)
        names = {match[1] or "class_path" for match in typed if match}
        for model in filter(None, (config.get("model") for config in self._configs)):
            names |= {*model, *model.get("init_args", ())} if isinstance(model, dict) else {"class_path"}
        return names - {"init_args"}

    def lay_under(self, config: Settings) -> None:
        """Parse again, with a config below all the user's."""
        self._configs.insert(0, config)
        self.parse({})

    def replace_config(self, old: Settings, new: Settings) -> None:
        """Parse again, with another config wherever the user gave the old one."""
        self._configs = [new if config == old else config for config in self._configs]
        self.parse({})

    def parse(self, stored: Settings) -> None:
        """Parse all the options, on top of those stored in a checkpoint."""
        self._parse(stored, self._configs, self._typed)
        if (seed := self.settings["seed_everything"]) is not False:
            seed_everything(None if seed is True else seed, workers=True)

    def print_if_asked(self) -> None:
        """Answer --print_config."""
        if "--print_config" in self._typed:
            print(as_yaml(self.settings))
            raise SystemExit(0)

    def _parse(self, stored: Settings, configs: list[Settings], typed: list[str]) -> None:
        classes = {
            "model": {"class_path": "cross_learning.FunctionalCrossLearning"},
            "data": {"class_path": _implied_data(self._configs, self._typed)},
        }
        args = []
        for layer in filter(None, [classes | stored, *configs]):
            args += ["--config", as_yaml(_masked(layer))]
        try:
            self.config = self.parser.parse_args([*args, *(arg for arg in typed if arg != "--print_config")])
        except argparse.ArgumentError as error:
            raise UsageError(one_line(str(error), self._command)) from error
        self.config.pop("config", None)
        text = self.parser.dump(self.config, skip_unset=False)
        self.settings: Settings = yaml.safe_load(text.replace(_MASK, "class_path"))

    def instantiate_classes(self) -> None:
        """Deferred to `make_trainer` and `instantiate`."""

    def make_trainer(self, callbacks: Sequence[Any] = (), loggers: Sequence[Any] = (), **overrides: Any) -> Trainer:
        """Build a Trainer with our callbacks and loggers before the user's."""
        for name, (default, own) in _MODULE_OPTIONS.items():
            require(self.settings["trainer"][name] == default, f"--trainer.{name} cannot work here. Use --model.{own}.")
        trainer_only = self.config.clone()
        trainer_only["model"] = trainer_only["data"] = None
        config = self.parser.instantiate(trainer_only)["trainer"].as_dict()
        config["callbacks"] = [*callbacks, *_as_list(config["callbacks"])]
        if config["logger"] is not False:
            config["logger"] = [*loggers, *_as_list(config["logger"])] or False
        if config["max_epochs"] is None:
            config["max_epochs"] = -1 if config["max_steps"] > 0 else DEFAULT_EPOCHS
        typed_devices = any(re.match(r"--trainer\.devices\b", argument) for argument in self._typed)
        model = pkgutil.resolve_name(self.settings["model"]["class_path"])
        ranks_items = isinstance(model, type) and issubclass(model, LowRankStructuredPrediction)
        config |= overrides
        try:
            trainer = Trainer(**config | chosen_devices(config, typed_devices, float64=ranks_items))
        except (ValueError, TypeError, RuntimeError, MisconfigurationException) as error:
            raise UsageError(f"{' '.join(str(error).split()).rstrip('.!')}. Check the --trainer options.") from error
        check_world(trainer)
        return trainer


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return value if isinstance(value, list) else [value]
