"""Providers by name: commkit's own, those of the entry-point group, and those registered."""

import importlib
import inspect
import re
from functools import cache
from importlib.metadata import entry_points
from typing import NamedTuple

from commkit.backends.base import BackendLike, CommBackend
from commkit.core.config import Config, did_you_mean, log
from commkit.errors import ConfigError

ENTRY_POINTS = "commkit.backends"
# A tie in the cost model goes to the earlier one.
_BUILT_IN = (
    "backends.local:LocalBackend",
    "backends.shm:ShmBackend",
    "backends.ipc:IpcBackend",
    "backends.mnnvl:MnnvlBackend",
    "backends.pinned:PinnedBackend",
    "backends.triton.provider:TritonRsagBackend",
    "backends.nvshmem:NvshmemBackend",
    "backends.nccl:NcclBackend",
    "selection.hierarchical:HierarchicalBackend",
    "backends.gloo:GlooBackend",
    "backends.flashinfer:FlashInferBackend",
)


class Named(NamedTuple):
    provider: str
    algorithm: str | None  # None for any


@cache
def providers() -> dict[str, CommBackend]:
    found: dict[str, CommBackend] = {}
    for module, _, cls in (path.partition(":") for path in _BUILT_IN):
        provider = getattr(importlib.import_module(f"commkit.{module}"), cls)()
        found[provider.name] = provider
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            add(found, entry.name, entry.load())
        except Exception as error:
            log.warning("commkit ignores the provider %s (%s): %s", entry.name, entry.value, error)
    return found


def add(found: dict[str, CommBackend], name: str, cls: type[CommBackend]) -> None:
    if not (inspect.isclass(cls) and issubclass(cls, CommBackend)):
        raise TypeError(f"cls must be a subclass of CommBackend, not {cls!r}")
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name) or name == "auto":
        raise ValueError(f"name must be lower-case letters, digits, _ or -, and not auto: {name!r}")
    if name not in found:
        found[name] = cls()
    elif type(found[name]) is not cls:
        raise ValueError(f"name {name!r} is taken by {type(found[name]).__name__}")


def labels() -> list[str]:
    return [f"{name}:{each}" for name, known in providers().items() for each in known.algorithms]


def as_typed(text: str) -> str:
    """Letter case and spaces do not matter in a name."""
    return "".join(text.split()).lower()


def parse(text: str) -> Named:
    """The provider and algorithm in "name" or "name:algorithm"."""
    name, colon, algorithm = as_typed(text).partition(":")
    known = providers()
    if name not in known:
        valid = ", ".join(["auto", *known])
        raise ValueError(f"{name!r} is no provider; valid: {valid}.{did_you_mean(name, known)}")
    valid_ones = known[name].algorithms
    if colon and algorithm not in valid_ones:
        hint = did_you_mean(algorithm, valid_ones)
        raise ValueError(
            f"{name} has no algorithm {algorithm!r}; valid: {', '.join(valid_ones)}.{hint}"
        )
    return Named(name, algorithm or None)


def parse_backend(backend: BackendLike) -> BackendLike:
    """The `backend` argument, checked, and with None for automatic selection."""
    if backend is None:
        return None
    if isinstance(backend, CommBackend):
        return None if backend.name == "auto" else backend
    if not isinstance(backend, str):
        raise TypeError(
            f"backend must be None, a provider's name or a CommBackend, not {backend!r}"
        )
    if as_typed(backend) == "auto":
        return None
    try:
        parse(backend)
    except ValueError as error:
        raise ValueError(f"backend: {error}") from None
    return backend


def check_names(config: Config) -> None:
    """Raises ConfigError if a variable lists what is no provider."""
    for variable, entries in {**config.preferences, "COMMKIT_DISABLE": config.disabled}.items():
        for entry in entries:
            try:
                if variable == "COMMKIT_DISABLE" and parse(entry).algorithm:
                    raise ValueError(f"it takes providers without an algorithm, not {entry!r}")
                if entry != "auto":
                    parse(entry)
            except ValueError as error:
                raise ConfigError(f"{variable}: {error}") from None
