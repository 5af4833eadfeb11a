"""Find a domain of a model by the name that a table gives it."""

import functools
from collections.abc import Sequence

from datamodules.names import name_key


class Places(dict[str, int]):
    """Each domain's index, under any spelling that fits only it. An unknown name gives -1."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__({name: place for place, name in enumerate(names)})
        self._names = names

    @functools.cached_property
    def _by_key(self) -> dict[str, int]:
        places: dict[str, int] = {}
        for place, key in enumerate(map(name_key, self._names)):
            places[key] = -1 if key in places else place
        return places

    def __missing__(self, name: str) -> int:
        return self._by_key.get(name_key(name), -1)
