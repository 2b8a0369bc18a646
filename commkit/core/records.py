"""Options as a graph's node can hold them: words for the constants, and lists of numbers."""

import dataclasses
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from numbers import Integral, Real
from typing import TypeVar, cast

import numpy as np
import torch

R = TypeVar("R", bound=type)
_RECORDS: dict[str, type] = {}
_RECORD_FIELDS: dict[type, tuple[str, ...]] = {}
_CONSTANTS = {"N": None, "Y": True, "n": False}


def record(cls: R) -> R:
    """Lets options hold instances of this dataclass."""
    _RECORDS[cls.__name__] = cls
    _RECORD_FIELDS[cls] = tuple(each.name for each in dataclasses.fields(cls))
    return cls


@dataclass
class Flat:
    """`words` spell the values' structure and constants. A graph may vary sizes and numbers."""

    words: list[str]
    sizes: list[int]
    numbers: list[float]

    def add(self, value: object, is_size: bool = False) -> None:
        """Dynamo traces this. Integers in a tuple are sizes."""
        if value is None:
            self.words.append("N")
        elif isinstance(value, bool | np.bool_):
            self.words.append("Y" if value else "n")
        elif isinstance(value, tuple):
            self.words.append(f"({len(value)}")
            for each in value:
                self.add(each, is_size=True)
        elif isinstance(value, str):
            self.words.append(f"S{value}")
        elif isinstance(value, IntEnum):
            self.words.append(f"I{operator.index(value.value)}")
        elif isinstance(value, int | Integral | torch.SymInt):
            self._add_integer(cast(int, value), is_size)
        elif isinstance(value, float | Real):
            self.words.append("F")
            self.numbers.append(cast(float, value))
        elif type(value) in _RECORD_FIELDS:
            self.words.append(f"R{type(value).__name__}")
            for name in _RECORD_FIELDS[type(value)]:
                self.add(getattr(value, name))
        else:
            raise TypeError(f"a compiled call cannot take a {type(value).__name__}")

    def _add_integer(self, value: int, is_size: bool) -> None:
        if is_size:
            self.words.append("Z")
            self.sizes.append(value)
        else:
            self.words.append(f"I{operator.index(value)}")

    def values(self) -> Iterator[object]:
        """What was added, in order."""
        words, sizes, numbers = iter(self.words), iter(self.sizes), iter(self.numbers)

        def read(word: str) -> object:
            kind, rest = word[0], word[1:]
            if kind == "Z":
                return next(sizes)
            if kind == "F":
                return next(numbers)
            if kind == "I":
                return int(rest)
            if kind == "S":
                return rest
            if kind == "(":
                return tuple([read(next(words)) for _ in range(int(rest))])
            if kind == "R":
                cls = _RECORDS[rest]
                return cls(**{name: read(next(words)) for name in _RECORD_FIELDS[cls]})
            return _CONSTANTS[word]

        return map(read, words)
