"""Every op as one node of a compiled or exported graph. Routing happens when the graph runs.

Rank and size are arguments, so that ranks never share a cached graph. Each node takes a token from
the one before, so that no compiler can reorder them, whatever this rank's own shapes are.
"""

import operator
import secrets
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from commkit import _torch
from commkit.call import OPS, Place
from commkit.dispatch import eager
from commkit.errors import CommError
from commkit.group import membership
from commkit.group.membership import GroupLike, identify
from commkit.records import Flat
from commkit.selection.router import BackendLike

if TYPE_CHECKING:
    from commkit.ops.base import Op

# What has no name that other processes know gets a random one, which finds nothing there.
_objects: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
_last_tokens: weakref.WeakKeyDictionary[object, Tensor] = weakref.WeakKeyDictionary()


@_torch.constant
def _name_of(value: object, identity: int) -> str:
    """Asking for `identity` makes Dynamo guard on the object."""
    value = _torch.real_object(value)
    if isinstance(value, ProcessGroup) and (ranks := _torch.global_ranks(value)):
        return f"{value.group_name}@{','.join(map(str, ranks))}"
    name = next((name for name, known in _objects.items() if known is value), None)
    _objects[name := name or f"#{secrets.token_hex(8)}"] = value
    return name


def _named(name: str) -> object:
    """Groups are "world", "0,1", a registered ProcessGroup as "name@0,1", or an object."""
    if name == "world":
        return None
    label, at, listed = name.rpartition("@")
    if name[0] == "#":
        found = _objects.get(name)
    else:
        found = ranks = tuple(map(int, listed.split(",")))
        if at:
            group = _torch.registered_group(label)
            found = group if group is not None and _torch.global_ranks(group) == ranks else None
    if found is None:
        raise CommError(
            f"this graph was made for a group or backend ({name}) that this process does not have. "
            "Compile or export it again, with None or a tuple of ranks as the group."
        )
    return found


@_torch.constant
def _locate(world: str, name: str, *ranks: int) -> tuple[str, int, int]:
    """Asking for `world` makes Dynamo compile again after the world has changed."""
    membership.watch_world()
    name = name or ",".join(map(str, identify(ranks).ranks))
    return name, *identify(cast(GroupLike, _named(name))).place


def locate(group: GroupLike) -> tuple[str, int, int]:
    """The group's name in a graph, this rank within it, and its size."""
    world = membership.world_tag
    if isinstance(group, tuple | list | range):
        return _locate(world, "", *[operator.index(rank) for rank in group])
    if group is None:
        return _locate(world, "world")
    guarded = isinstance(group, ProcessGroup) and _torch.dynamo_guards_groups()
    return _locate(world, _name_of(group, 0 if guarded else id(group)))


def run(op: "Op", group: GroupLike, backend: BackendLike, args: tuple[object, ...]) -> object:
    name, rank, size = locate(group)
    if backend is not None and not isinstance(backend, str):
        backend = "auto" if backend.name == "auto" else _name_of(backend, id(backend))

    def traced(*values: object) -> list[Tensor]:
        flat = Flat([], [], [], [])
        for value in values:
            flat.add(value)
        where = op.name, name, rank, size, backend or "auto"
        return torch.ops.commkit.call(
            flat.tensors, flat.sizes, flat.numbers, " ".join(flat.words), *where
        )

    return op.trace(traced, Place(rank, size), *args)


def _chained(tensors: list[Tensor], *rest: object) -> list[Tensor]:
    tracer = _torch.current_tracer()
    token, *results = torch.ops.commkit.call_after(
        tracer and _last_tokens.get(tracer), tensors, *rest
    )
    if tracer:
        _last_tokens[tracer] = token
    return results


def _arguments(
    tensors: list[Tensor], sizes: list[int], numbers: list[float], words: str
) -> tuple[object, ...]:
    return tuple(Flat(words.split(), tensors, sizes, numbers).values())


def _run(after: Tensor | None, *node: Any) -> list[Tensor]:
    op, name, rank, size, backend = node[4:]
    group = cast(GroupLike, _named(name))
    backend = _named(backend) if backend[0] == "#" else backend
    if (place := identify(group).place) != (rank, size):
        raise CommError(
            f"this graph was made for rank {rank} of {size}, and runs on rank {place.rank} of "
            f"{place.size}. Compile or export it again."
        )
    call = partial(eager.run, OPS[op], group, cast(BackendLike, backend))
    results = OPS[op].results(lambda *args: call(args), *_arguments(*node[:4]))
    return [node[0][0].new_empty(1, dtype=torch.uint8), *results]


def _fake(after: Tensor | None, *node: Any) -> list[Tensor]:
    (like, *_), (op, _, rank, size, _) = node[0], node[4:]
    layouts = OPS[op].describe(Place(rank, size), *_arguments(*node[:4])).results.values()
    results = [like.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in layouts]
    return [like.new_empty(1, dtype=torch.uint8), *results]


# Engines cache graphs, so a change to this schema, or to an op's `args`, needs new names.
_SCHEMA = (
    "Tensor[] tensors, SymInt[] sizes, float[] numbers, str words, "
    "str op, str group, int rank, int size, str backend) -> Tensor[]"
)
_library = torch.library.Library("commkit", "DEF")
_library.define(f"call({_SCHEMA}", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("call", _chained, "CompositeImplicitAutograd")
_library.define(f"call_after(Tensor? after, {_SCHEMA}", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("call_after", _run, "CompositeExplicitAutograd")
_library.impl("call_after", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("commkit::call_after", _fake, lib=_library)
_torch.keep_in_graphs("commkit::call_after", _library)
