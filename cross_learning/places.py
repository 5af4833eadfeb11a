"""Find a domain of a model by the name that a table gives it."""

import functools
from collections.abc import Mapping
from typing import Any

from datamodules.names import name_key


def merges_spellings(spec: Mapping[str, Any]) -> bool:
    """Whether the model's data took names that differ only in case or spacing for one."""
    return spec.get("reading", {}).get("merge_spellings", True)


class Places(dict[str, int]):
    """Each domain's index, under any spelling that fits only it. An unknown name gives -1."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        super().__init__({name: place for place, name in enumerate(spec["domains"])})
        self._names = spec["domains"] if merges_spellings(spec) else []

    @functools.cached_property
    def _by_key(self) -> dict[str, int]:
        places: dict[str, int] = {}
        for place, key in enumerate(map(name_key, self._names)):
            places[key] = -1 if key in places else place
        return places

    def __missing__(self, name: str) -> int:
        return self._by_key.get(name_key(name), -1)
