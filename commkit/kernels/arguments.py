"""A kernel's parameter block, laid out by reading the structs that its headers declare."""

import ctypes
import re
from collections.abc import Iterator
from functools import cache

from commkit.kernels.kernel import Kernel, headers

_SCALARS = {"u32": ctypes.c_uint32, "u64": ctypes.c_uint64, "float": ctypes.c_float}
_LENGTHS = "kRanks", "kShards", "kParts"  # the constants that may size an array


def _with_includes(path: str) -> Iterator[str]:
    yield path
    for included in re.findall(r'#include "(.+)"', headers()[path]):
        yield from _with_includes(included)


@cache
def _structs(paths: tuple[str, ...]) -> dict[str, str]:
    """The body of each struct without nested braces that these headers reach."""
    files = {file for path in paths for file in _with_includes(f"{path}.cuh")}
    text = re.sub(r"//.*", "", "".join(headers()[file] for file in files))
    return dict(re.findall(r"struct (\w+) \{([^{}]*)\};", text))


@cache
def _structure(name: str, paths: tuple[str, ...], **lengths: int) -> type[ctypes.Structure]:
    fields: list[tuple[str, type]] = []
    nested: list[str] = []
    for declaration in _structs(paths)[name].replace("const ", "").split(";")[:-1]:
        kind, declarators = declaration.replace("*", " *").split(None, 1)
        for pointer, field, length in re.findall(r"(\*?)\s*(\w+)(?:\[(\w+)\])?", declarators):
            ctype: type = _SCALARS.get("u64" if pointer else kind)  # type: ignore[assignment]
            if ctype is None:
                ctype = _structure(kind, paths, **lengths)
                nested += [] if length else [field]
            fields.append((field, ctype * lengths[length] if length else ctype))  # type: ignore[operator, arg-type]
    # Without slots, a misspelt field would be accepted. An empty struct has one byte in C++.
    members = {"__slots__": (), "_anonymous_": nested, "_fields_": fields or [("_", ctypes.c_byte)]}
    return type(name, (ctypes.Structure,), members)


def structure_of(kernel: Kernel) -> type[ctypes.Structure]:
    """The fields of nested structs are its own."""
    paths = tuple(part.path for part in kernel.parts)
    lengths = {name: n for name, n in kernel.constants.items() if name in _LENGTHS}
    return _structure("Arguments", paths, **lengths)
