"""Arguments that are records of tensors and values, taken apart in one way for all ops."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from enum import IntEnum
from numbers import Integral, Real
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from commkit.call import PACKET_BYTES

R = TypeVar("R", bound="Record")
_RECORDS: dict[str, type["Record"]] = {}
_PLAIN = {type(None), bool, int, float}
_INTEGERS = (int, Integral, np.bool_, torch.SymInt)


class Record:
    """A dataclass that `@record` has registered."""

    _name: ClassVar[str]
    _fields: ClassVar[tuple[str, ...]]
    _integers: ClassVar[dict[str, str]]  # fields, with what they must be
    _sizes: ClassVar[tuple[str, ...]] = ()  # fields that may change without a recompilation


def record(cls: type[R]) -> type[R]:
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    cls._name, cls._fields = cls.__name__, tuple(field.name for field in fields)
    kinds = {bool: "a bool", int: "an integer"}
    cls._integers = {f.name: kinds[t] for f in fields if (t := type(f.default)) in kinds}
    _PLAIN.update(type(f.default) for f in fields if isinstance(f.default, IntEnum))
    _RECORDS[cls._name] = cls
    return cls


def check_integers(value: Record, prefix: str = "") -> None:
    """Counts and flags decide the route, and nothing may wait for a device to learn them."""
    for name, kind in value._integers.items():
        if not isinstance(given := getattr(value, name), _INTEGERS):
            raise TypeError(f"{prefix}{name} must be {kind}, not {type(given).__name__}")


def signature(value: object) -> object:
    """What decides a value's checks, route and copies. It holds no tensor.

    Types count, since 128 and 128.0 are equal and only one may be valid.
    """
    if isinstance(value, Tensor):  # a sparse one raises here, and the checks will name it
        address = value.data_ptr()
        is_dense = address and not address % PACKET_BYTES and value.is_contiguous()
        is_dense = is_dense and not value.is_neg()
        return value.shape, value.dtype, value.device, value.requires_grad, is_dense
    if isinstance(value, Record):
        fields = vars(value).values()
        return (
            type(value),
            *map(type, fields),
            *[x if type(x) in _PLAIN else signature(x) for x in fields],
        )
    if isinstance(value, (tuple, list)):
        return tuple, *map(signature, value)
    return type(value), value


def tensors_of(value: Record) -> dict[str, Tensor]:
    """By their paths, as `attrgetter` takes them."""
    found = {}
    for name, field in vars(value).items():
        if type(field) in _PLAIN:
            continue
        if isinstance(field, Tensor):
            found[name] = field
        elif isinstance(field, Record):
            found |= {f"{name}.{path}": x for path, x in tensors_of(field).items()}
    return found


def map_tensors(value: R, change: Callable[[Tensor], Tensor]) -> R:
    """The record itself if `change` returns each of its tensors as it is."""
    changed = {}
    for name, old in vars(value).items():
        if type(old) not in _PLAIN and isinstance(old, (Tensor, Record)):
            new = change(old) if isinstance(old, Tensor) else map_tensors(old, change)
            if new is not old:
                changed[name] = new
    return dataclasses.replace(value, **changed) if changed else value  # type: ignore[type-var]


@dataclasses.dataclass
class Flat:
    """Arguments as a graph can hold them. `words` spell their structure and their constants."""

    words: list[str]
    tensors: list[Tensor]
    sizes: list[int]
    numbers: list[float]

    def add(self, value: object, is_size: bool = False) -> None:
        """Dynamo traces this. Integers in a nested tuple are sizes, and all others constants."""
        if value is None or isinstance(value, bool | np.bool_):
            self.words.append("N" if value is None else "Y" if value else "n")
        elif isinstance(value, Tensor):
            self._append("T", self.tensors, value)
        elif isinstance(value, Record):
            self.words.append(f"R{value._name}")
            for name in value._fields:
                self.add(getattr(value, name), name in value._sizes)
        elif isinstance(value, tuple | list):
            self.words.append(f"({len(value)}")
            for each in value:
                self.add(each, True)
        elif isinstance(value, str):
            self.words.append(f"S{value}")
        elif isinstance(value, IntEnum):
            self.words.append(f"I{operator.index(value.value)}")
        elif isinstance(value, _INTEGERS):
            if is_size:
                self._append("Z", self.sizes, value)
            else:
                self.words.append(f"I{operator.index(value)}")  # type: ignore[arg-type]
        elif isinstance(value, float | Real):
            self._append("F", self.numbers, value)
        else:
            raise TypeError(f"a compiled call cannot take a {type(value).__name__}")

    def _append(self, word: str, values: list, value: object) -> None:
        self.words.append(word)
        values.append(value)

    def values(self) -> Iterator[object]:
        """What was added, in order."""
        words = iter(self.words)
        stored = {"T": iter(self.tensors), "Z": iter(self.sizes), "F": iter(self.numbers)}

        def read(word: str) -> object:
            kind, rest = word[0], word[1:]
            if kind in stored:
                return next(stored[kind])
            if kind == "R":
                cls = _RECORDS[rest]
                return cls(**{name: read(next(words)) for name in cls._fields})
            if kind == "(":
                return tuple([read(next(words)) for _ in range(int(rest))])
            return int(rest) if kind == "I" else rest if kind == "S" else _CONSTANTS[word]

        return map(read, words)


_CONSTANTS = {"N": None, "Y": True, "n": False}
