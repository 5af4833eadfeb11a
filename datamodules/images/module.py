"""Images in a domain/class/image tree, a zip of one, or a manifest."""

import posixpath
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.archives import unpack
from datamodules.base import SplitDataModule
from datamodules.errors import DataError, progress_bar
from datamodules.images.augmentation import Augmentation, AugmentedImages, Transform, shift_and_flip, stored_form
from datamodules.images.cache import cached_images
from datamodules.images.decoding import to_floats, unreadable_error
from datamodules.images.files import Listing, list_tree
from datamodules.images.manifest import label_sets, note_on_separators, read_manifest
from datamodules.names import index_names, name_key
from datamodules.samples import Samples, fingerprints
from datamodules.storage import ArrayFile, build_once, default_cache_dir, digest, has_sizes, write_chunks

_IMAGENET = {"input_mean": [0.485, 0.456, 0.406], "input_std": [0.229, 0.224, 0.225]}
_ENCODING_BATCH = 32


class DomainFolderDataModule(SplitDataModule):
    """Images under `root`, decoded once into a cache.

    Args:
        root: A folder laid out as domain/class/image, or a zip file of one. With a manifest, where its paths start.
        manifest: A CSV with the columns path, domain, label and optionally split and group, or a folder of lists
            named DOMAIN_SPLIT.txt.
        image_size: Side of the square to which every image is resized.
        augment: true shifts and mirrors training images at random. Or your own transform of one image: an import
            path, a mapping with class_path and init_args, a list of these, or the transform itself.
        skip_unreadable: Leave out images that cannot be decoded, in place of stopping.
        cache_dir: Where decoded images are kept. By default ~/.cache/cross-learning.
        label_separator: The text between an image's labels, such as ";", where it may have several or none.
    """

    _absent_label = 0.0  # an image has only the labels that are listed for it

    def __init__(
        self,
        root: str | Path | None = None,
        manifest: str | Path | None = None,
        image_size: int = 64,
        augment: bool | Transform = False,
        skip_unreadable: bool = False,
        cache_dir: str | Path | None = None,
        label_separator: str | None = None,
        **kwargs: Any,
    ) -> None:
        with warnings.catch_warnings(action="ignore"):  # that a transform among the options is an nn.Module
            super().__init__(**kwargs)
        if not 1 <= image_size <= 2048:
            raise DataError(f"image_size is {image_size}. Give a side from 1 to 2048 pixels.")
        if label_separator == "":
            raise DataError("label_separator is empty. Give the text between two labels, such as ';'.")
        self.label_separator = label_separator
        self.root, self.manifest = self._absolute("root", root), self._absolute("manifest", manifest)
        self.cache_dir = self._absolute("cache_dir", cache_dir) or default_cache_dir()
        self.image_size, self.augment, self.skip_unreadable = image_size, augment, skip_unreadable
        self._augmentation: Augmentation | None = None
        if augment and not isinstance(augment, int | np.bool_):
            self._augmentation, self.hparams["augment"] = Augmentation(augment, image_size), stored_form(augment)

    def _folder(self) -> Path:
        root = self.root or (self.manifest.parent if self.manifest else None)
        if root is None:
            raise DataError("No images were named. Set `root` to their folder.")
        return unpack(root, self.cache_dir) if root.is_file() else root

    def _list(self) -> Listing:
        if self.manifest is None:
            return list_tree(self._folder())
        return read_manifest(self.manifest, self._folder(), self.label_separator is not None, self._reader)

    def _read(self) -> Samples:
        listing = self._list()
        paths = [posixpath.join(listing.root, path) for path in listing.paths]
        source = (str(self.root), str(self.manifest))
        pixels, contents, unreadable = cached_images(source, paths, self.image_size, self.cache_dir)
        failures = {paths[i]: reason for i, reason in unreadable.items()}
        if failures and (not self.skip_unreadable or len(failures) == len(paths)):
            raise unreadable_error(failures, "set `skip_unreadable` to true")
        kept = [i for i in range(len(paths)) if i not in unreadable]
        domain_names, domains = index_names([listing.domains[i] for i in kept])
        cells, problems = [listing.labels[i] for i in kept], listing.problems
        if self.label_separator is None:
            names, targets = index_names(cells)
            problems += note_on_separators(names)
            label_keys = [name_key(cell) for cell in cells]
        else:
            names, targets = label_sets(cells, self.label_separator)
            label_keys = [";".join(name_key(names[i]) for i in np.flatnonzero(row)) for row in targets]
        keys = fingerprints(
            f"{name_key(domain_names[domain])}/{label}/{name_key(paths[i].rpartition('/')[2].rpartition('.')[0])}"
            for i, domain, label in zip(kept, domains.tolist(), label_keys, strict=True)
        )
        pixels = pixels.only(np.array(kept)) if failures else pixels
        return Samples(
            domain_names,
            None if self.label_separator else names,
            domains,
            targets,
            pixels if self._augmentation is None else AugmentedImages(pixels, self._augmentation),
            keys,
            contents[kept],
            fingerprints(name_key(listing.groups[i]) or f"\0{i}" for i in kept) if listing.groups else None,
            np.array(listing.splits)[kept] if listing.splits else None,
            problems + [f"Skipped {path}: {reason}." for path, reason in failures.items()],
            label_names=names if self.label_separator else None,
        )

    def _describe_inputs(self) -> dict[str, Any]:
        return {"input_shape": [3, self.image_size, self.image_size], "input_kind": "image", **_IMAGENET}

    def _finish(self, inputs: torch.Tensor, seed: tuple[int, ...] | None) -> torch.Tensor:
        built_in = self.augment and self._augmentation is None
        return to_floats(shift_and_flip(inputs, seed) if built_in and seed else inputs)

    def use_encoder(self, encode: Callable[[torch.Tensor], torch.Tensor] | None, identity: str = "") -> None:
        """Serve `encode(images)` in place of the images, computed once for each `identity` and kept in the cache.

        Augmented images differ in every epoch, so they are served as they are.
        """
        self._features = None
        if encode is None or self.augment:
            return
        pixels: ArrayFile = self._inputs

        def features(start: int, count: int) -> np.ndarray:
            return encode(to_floats(torch.tensor(pixels[start : start + count]))).float().cpu().numpy()

        def chunks() -> Iterator[bytes]:
            starts = range(0, pixels.shape[0], _ENCODING_BATCH)
            for start in progress_bar("Computing features", " batches", iterable=starts):
                yield features(start, _ENCODING_BATCH).tobytes()

        shape = (pixels.shape[0], *features(0, 1).shape[1:])
        entry = pixels.path.parent / f"features_{digest((identity, shape))}-1"
        size = 4 * int(np.prod(shape))
        build_once(
            entry,
            size,
            lambda folder: write_chunks(folder / "features", chunks()),
            lambda folder: has_sizes(folder, {"features": size}),
        )
        self._features = ArrayFile(entry / "features", np.float32, shape)
