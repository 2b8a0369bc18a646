"""Every op as one node of a compiled or exported graph. Routing happens when the graph runs.

Rank and size are arguments, so that ranks never share a cached graph. Each node takes a token from
the one before, so that no compiler can reorder them, whatever this rank's own shapes are.
"""

import operator
import secrets
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from commkit.backends.base import BackendLike
from commkit.core import torch_private
from commkit.core.call import Place
from commkit.core.checks import check_tensor
from commkit.core.op import OPS, Inputs, Op, Options
from commkit.core.records import Flat
from commkit.dispatch import eager
from commkit.dispatch.staging import check_outs
from commkit.errors import CommError
from commkit.group import membership
from commkit.group.membership import GroupLike, group_of_mesh, identify

# What has no name that other processes know gets a random one, which finds nothing there.
_objects: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
_last_tokens: weakref.WeakKeyDictionary[object, Tensor] = weakref.WeakKeyDictionary()


@torch_private.constant
def _name_of(value: object, identity: int) -> str:
    """A group's or a provider's name in a graph. Asking for `identity` makes Dynamo guard on it."""
    value = torch_private.real_object(value)
    if isinstance(value, ProcessGroup) and (ranks := torch_private.global_ranks(value)):
        return f"{value.group_name}@{','.join(map(str, ranks))}"
    for name, known in _objects.items():
        if known is value:
            return name
    name = f"#{secrets.token_hex(8)}"
    _objects[name] = value
    return name


def _named(name: str) -> Any:
    """What a name means: "world", "0,1", a registered ProcessGroup as "name@0,1", or an object."""
    if name == "world":
        return None
    label, at, listed = name.rpartition("@")
    if name[0] == "#":
        found = _objects.get(name)
    else:
        found = ranks = tuple(map(int, listed.split(",")))
        if at:
            group = torch_private.registered_group(label)
            is_same = group is not None and torch_private.global_ranks(group) == ranks
            found = group if is_same else None
    if found is None:
        raise CommError(
            f"this graph was made for a group or backend ({name}) that this process does not have. "
            "Compile or export it again, with None or a tuple of ranks as the group."
        )
    return found


@torch_private.constant
def _locate(world: str, name: str, *ranks: int) -> tuple[str, int, int]:
    """Asking for `world` makes Dynamo compile again after the world has changed."""
    membership.watch_world()
    name = name or ",".join(map(str, identify(ranks).ranks))
    return name, *identify(_named(name)).place


def locate(group: GroupLike) -> tuple[str, int, int]:
    """The group's name in a graph, this rank within it, and its size."""
    world = membership.world_tag
    if isinstance(group, DeviceMesh):
        group = group_of_mesh(group)
    if isinstance(group, tuple | list | range):
        return _locate(world, "", *[operator.index(rank) for rank in group])
    if group is None:
        return _locate(world, "world")
    guarded = isinstance(group, ProcessGroup) and torch_private.dynamo_guards_groups()
    return _locate(world, _name_of(group, 0 if guarded else id(group)))


def node_arguments(
    op: Op[Options], group: GroupLike, backend: BackendLike, inputs: Inputs, options: Options
) -> tuple[object, ...]:
    """The arguments of torch.ops.commkit.op, in the order of _Node."""
    name, rank, size = locate(group)
    if backend is not None and not isinstance(backend, str):
        backend = "auto" if backend.name == "auto" else _name_of(backend, id(backend))
    flat = Flat([], [], [])
    for field, value in zip(op.options_type._fields, options, strict=True):
        flat.add(value, is_size=field in op.size_options)
    given = "".join(["-" if x is None else "T" for x in inputs])
    tensors = [check_tensor("each input", x) for x in inputs if x is not None]
    words = " ".join(flat.words)
    where = name, rank, size, backend or "auto"
    return tensors, given, flat.sizes, flat.numbers, words, op.name, op.function, *where


def run(
    op: Op[Options],
    group: GroupLike,
    backend: BackendLike,
    inputs: Inputs,
    outs: Inputs,
    options: Options,
) -> list[Any]:
    """A node writes to none of its arguments, so each `out` costs a copy."""
    token, *rest = torch.ops.commkit.op(*node_arguments(op, group, backend, inputs, options))
    absent, made = token.shape[0] - 1, list(rest)  # to torch 2.11's Dynamo, `rest` is a tuple
    results = [None if absent >> slot & 1 else made.pop(0) for slot in range(len(outs))]
    check_outs(op, results, outs, token.device)
    for slot, out in enumerate(outs):
        if out is not None:
            (out.detach() if out.requires_grad else out).copy_(results[slot])
            results[slot] = out
    return results


class _Node(NamedTuple):
    tensors: list[Tensor]
    given: str  # a letter for each input: T for the next of `tensors`, and - for None
    sizes: list[int]
    numbers: list[float]
    words: str
    op: str
    function: str
    group: str
    rank: int
    size: int
    backend: str

    def call(self) -> tuple[Op, Inputs, tuple]:
        """The op, its inputs and its options."""
        op, tensors = OPS[self.op].called(self.function), iter(self.tensors)
        inputs = tuple([next(tensors) if letter == "T" else None for letter in self.given])
        values = Flat(self.words.split(), self.sizes, self.numbers).values()
        return op, inputs, op.options_type(*values)

    def returning(self, results: Sequence[Tensor | None]) -> list[Tensor]:
        """The token, then the results. A node cannot return None, so the empty token's rows,
        less one, have a bit for each result that the call does not make.
        """
        absent = sum(1 << slot for slot, x in enumerate(results) if x is None)
        token = self.tensors[0].new_empty(1 + absent, 0, dtype=torch.uint8)
        return [token, *[x for x in results if x is not None]]


def _chained(*node: object) -> list[Tensor]:
    tracer = torch_private.current_tracer()
    token, *results = torch.ops.commkit.op_after(tracer and _last_tokens.get(tracer), *node)
    if tracer:
        _last_tokens[tracer] = token
    return [token, *results]


def _run(after: Tensor | None, *arguments: Any) -> list[Tensor]:
    node = _Node(*arguments)
    group = _named(node.group)
    backend = _named(node.backend) if node.backend[0] == "#" else node.backend
    place = identify(group).place
    if place != (node.rank, node.size):
        raise CommError(
            f"this graph was made for rank {node.rank} of {node.size}, and runs on rank "
            f"{place.rank} of {place.size}. Compile or export it again."
        )
    op, inputs, options = node.call()
    outs = (None,) * op.output_count(inputs)
    return node.returning(eager.run(op, group, backend, inputs, outs, options))


def _fake(after: Tensor | None, *arguments: Any) -> list[Tensor]:
    node = _Node(*arguments)
    op, inputs, options = node.call()
    _, outputs = op.describe(Place(node.rank, node.size), inputs, options)
    new = node.tensors[0].new_empty_strided
    return node.returning(
        [None if y is None else new(y.shape, y.strides, dtype=y.dtype) for y in outputs]
    )


# Engines cache graphs, so a change to this schema or an op's inputs or options needs a new name.
_SCHEMA = (
    "Tensor[] tensors, str given, SymInt[] sizes, float[] numbers, str words, "
    "str op, str function, str group, int rank, int size, str backend) -> Tensor[]"
)
_library = torch.library.Library("commkit", "DEF")
_library.define(f"op({_SCHEMA}", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("op", _chained, "CompositeImplicitAutograd")
_library.define(f"op_after(Tensor? after, {_SCHEMA}", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("op_after", _run, "CompositeExplicitAutograd")
_library.impl("op_after", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("commkit::op_after", _fake, lib=_library)
torch_private.keep_in_graphs("commkit::op_after", _library)
