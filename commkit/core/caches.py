"""A cache for what depends on sizes, which come in endless combinations."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedDict(OrderedDict[K, V]):
    """Forgets its oldest entry to make room for a new one."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most

    def keep(self, key: K, value: V) -> V:
        while len(self) >= self.most:
            self.popitem(last=False)
        self[key] = value
        return value
