"""Checks that what we replace in vLLM is still what we take it for."""

import inspect
from collections.abc import Callable
from typing import TypeVar

C = TypeVar("C", bound=type)


def require_alike(ours: Callable[..., object], theirs: Callable[..., object]) -> None:
    own, other = (list(inspect.signature(each).parameters) for each in (ours, theirs))
    if own != other:
        raise AttributeError(f"{ours.__name__} now takes {other}")


def overriding(cls: C) -> C:
    """Each public method of `cls` must have its like in the base class."""
    for name in vars(cls):
        if not name.startswith("_") and callable(ours := getattr(cls, name)):
            require_alike(ours, getattr(cls.__mro__[1], name))
    return cls
