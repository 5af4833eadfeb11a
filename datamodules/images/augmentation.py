"""Augmentation: ours of whole batches, and a user's own, which is described in builtins and applied image by image."""

import enum
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from datamodules.batches import seeded
from datamodules.errors import DataError
from datamodules.storage import ArrayFile

Transform = str | dict[str, Any] | list[Any] | Callable
"""An import path, a mapping with class_path and init_args, a list to apply in order, or the transform itself."""

_UNSTORED = "<not stored>"  # what a checkpoint holds in place of an object that has no description
_EXAMPLE = "torchvision.transforms.v2.RandAugment"
_RANGE_SLACK = 0.5  # added noise may leave [0, 1] a little, and a normalisation leaves it by more


def shift_and_flip(images: torch.Tensor, seed: tuple[int, ...]) -> torch.Tensor:
    """Shift each of (images, size, size, 3) by up to an eighth, repeating its edge, and mirror half of them."""
    count, size = images.shape[:2]
    rng, reach = np.random.default_rng(seed), size // 8
    lines = np.clip(np.arange(size) + rng.integers(-reach, reach + 1, (2, count, 1)), 0, size - 1)
    lines[1] = np.where(rng.random((count, 1)) < 0.5, lines[1, :, ::-1], lines[1])
    rows, columns = torch.from_numpy(lines).to(images.device, non_blocking=images.is_cuda)
    return images[torch.arange(count, device=images.device)[:, None, None], rows[:, :, None], columns[:, None, :]]


def build(option: Any) -> Any:
    """Make the transform that an option describes."""
    if isinstance(option, list | tuple):
        return _imported("torchvision.transforms.Compose")([build(item) for item in option])
    if callable(option) and not isinstance(option, type):
        return option
    described = option if isinstance(option, Mapping) else {"class_path": option}
    arguments = described.get("init_args") or {}
    if "class_path" not in described or not isinstance(arguments, Mapping):
        raise DataError(f"`augment` holds {option}. Give class_path and, if needed, a mapping as init_args.")
    path = described["class_path"]
    # The command's parser puts a typed --data.augment.init_args.NAME beside class_path.
    arguments = {**arguments, **{k: v for k, v in described.items() if k not in ("class_path", "init_args")}}
    kind = path if callable(path) else _imported(path)
    if inspect.isfunction(kind) and not arguments:
        return kind
    if not (isinstance(kind, type) and any("__call__" in vars(base) for base in kind.__mro__)):
        raise DataError(f"`augment` names {path}, which is no transform. Name a class such as {_EXAMPLE}.")
    try:
        defaults = {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}
        return kind(**{name: _argument(name, value, defaults.get(name)) for name, value in arguments.items()})
    except DataError:
        raise
    except Exception as error:  # the user's class may raise anything
        raise DataError(f"`augment` cannot make {path} ({_brief(error)}). Check its init_args.") from error


def _imported(path: Any) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise DataError(
            f"`augment` names {path!r}, which cannot be imported ({error}). Give true, or a path such as {_EXAMPLE}."
        ) from error


def _argument(name: str, value: Any, default: Any) -> Any:
    """Turn what YAML can hold into what a transform takes: inner transforms, enums and dtypes."""
    if isinstance(value, Mapping) and "class_path" in value:
        return build(value)
    if isinstance(value, list | tuple):
        return [build(item) if name == "transforms" else _argument(name, item, None) for item in value]
    if isinstance(value, str) and isinstance(default, enum.Enum):
        return type(default)(value.lower())
    if isinstance(value, str) and name == "dtype":
        return getattr(torch, value.removeprefix("torch."))
    return value


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def stored_form(option: Any) -> Any:
    """The option in builtins, if they rebuild the same transform. Otherwise the option as it is."""
    try:
        description = _described(option)
        if _state(build(description)) == _state(build(option)):
            return description
    except (DataError, AttributeError, TypeError, ValueError, RuntimeError):
        pass
    return option


def _described(value: Any) -> Any:
    """torchvision's transforms keep each argument of their constructor in an attribute of its name."""
    if isinstance(value, enum.Enum):
        return value.value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, list | tuple | torch.nn.ModuleList):
        return [_described(item) for item in value]
    if isinstance(value, Mapping):
        return {name: _described(item) for name, item in value.items()}
    kind = value if isinstance(value, type) or inspect.isfunction(value) else type(value)
    if kind.__module__ == "__main__":
        raise ValueError("another process cannot import it")
    public = kind.__module__.partition("._")[0]  # torchvision's private files may move
    path = f"{public if public.startswith('torchvision.') else kind.__module__}.{kind.__qualname__}"
    if kind is value:
        return path
    arguments = {name: getattr(value, name, None) for name in inspect.signature(kind).parameters}
    return {"class_path": path, "init_args": _described({k: v for k, v in arguments.items() if v is not None})}


def _state(value: Any) -> Any:
    """All that an object holds, in a form that can be compared."""
    if isinstance(value, list | tuple):
        return [_state(item) for item in value]
    if isinstance(value, Mapping):
        return {name: _state(item) for name, item in value.items()}
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, type) or inspect.isroutine(value) or not hasattr(value, "__dict__"):
        return value
    return type(value), _state(vars(value))


class Augmentation:
    """A transform that has been tried on an image of the data's size, and is checked at every call."""

    def __init__(self, option: Any, size: int) -> None:
        self.size, self.takes_pil = size, False
        self.transform = None if option == _UNSTORED else build(option)  # scoring needs none
        if self.transform is None:
            return
        trial = np.random.default_rng(0).integers(0, 256, (size, size, 3), dtype=np.uint8)
        with seeded((0,)):
            try:
                self.transform(self._given(trial))
            except Exception:  # as from a pipeline that was written for ImageFolder, and has ToTensor in it
                self.takes_pil = True
            self(trial)

    def _given(self, pixels: np.ndarray) -> Any:
        return Image.fromarray(pixels) if self.takes_pil else torch.tensor(pixels).permute(2, 0, 1)

    def __call__(self, pixels: np.ndarray) -> torch.Tensor:
        """Transform (size, size, 3) bytes into bytes, or into floats on the same scale."""
        if self.transform is None:
            raise DataError(
                "The checkpoint could not store `augment`, an object that was made in Python. To train on, give it "
                "again."
            )
        try:
            image = self.transform(self._given(pixels))
        except Exception as error:
            raise DataError(
                f"`augment` fails on an image ({_brief(error)}). It must take one image, as a tensor of bytes or from "
                "PIL, and return one."
            ) from error
        if isinstance(image, Image.Image):
            image = torch.tensor(np.asarray(image.convert("RGB"))).permute(2, 0, 1)
        if not isinstance(image, torch.Tensor):
            raise DataError(f"`augment` returns a {type(image).__name__}. Have it return one tensor or PIL image.")
        if image.shape not in ((3, self.size, self.size), (1, self.size, self.size)):
            raise DataError(
                f"`augment` returns the shape {list(image.shape)}, and `image_size` is {self.size}. Make them agree, "
                "since validation and test images are not transformed."
            )
        image = image.as_subclass(torch.Tensor).detach().expand(3, -1, -1).permute(1, 2, 0)
        if image.dtype == torch.uint8:
            return image
        if not (image.is_floating_point() and (image - 0.5).abs().max() <= 0.5 + _RANGE_SLACK):
            raise DataError(
                f"`augment` returns {image.dtype} from {image.min():.3g} to {image.max():.3g}. Have it return bytes or "
                "floats from 0 to 1, and leave Normalize out: the model normalises its own inputs."
            )
        return image.float() * 255


class AugmentedImages:
    """Cached images, which the loader asks to be `augmented` for a training step.

    It has no `nbytes`, so the images stay on the host, where `num_workers` can share the work.
    """

    def __init__(self, pixels: ArrayFile, augmentation: Augmentation) -> None:
        self.pixels, self.augmentation, self.shape = pixels, augmentation, pixels.shape

    def __getitem__(self, indices: Any) -> np.ndarray:
        return self.pixels[indices]

    def augmented(self, indices: np.ndarray, seed: tuple[int, ...]) -> torch.Tensor:
        """Each image with draws of its own, which depend on the step's seed alone."""
        with seeded(seed):
            return torch.stack([self.augmentation(image) for image in self.pixels[indices]])
