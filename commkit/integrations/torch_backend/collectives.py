"""torch.distributed's collectives on commkit's ops. Each function runs when it has its turn.

Only the number of a tensor's elements counts, as on gloo and NCCL. No choice of op here depends on
a shape or a stride, which ranks may differ in.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from commkit.core.call import FLOATS
from commkit.core.checks import check_root, check_tensor, equal_parts, rows_of
from commkit.core.op import Op, Options
from commkit.core.shapes import Shape
from commkit.core.tensors import require_writable
from commkit.dispatch import eager
from commkit.ops.all_gather import ALL_GATHER_INTO_TENSOR, GatherOptions
from commkit.ops.all_reduce import ALL_REDUCE, ReduceOptions
from commkit.ops.all_to_all import ALL_TO_ALL, SplitOptions
from commkit.ops.broadcast import BROADCAST, RootOptions
from commkit.ops.point_to_point import RECV, SEND, PeerOptions
from commkit.ops.reduce_scatter import TOKEN_REDUCE_SCATTER, ScatterOptions
from commkit.ops.token_all_gather import TOKEN_ALL_GATHER, TokenOptions

Tensors = Sequence[Tensor]


class Context(NamedTuple):
    """What a call has beside its tensors."""

    group: ProcessGroup
    function: str  # its name in torch.distributed
    reduce_op: str
    root: int

    def run(self, op: Op[Options], x: Tensor, out: Tensor, options: Options) -> None:
        eager.run(op.called(self.function), self.group, None, (x,), (out,), options)


def _plain(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


def _flat(x: Tensor) -> Tensor:
    return _plain(x).reshape(-1)


def _joined(parts: Tensors) -> Tensor:
    if len({part.dtype for part in parts}) > 1:
        raise ValueError("the tensors of a list must have one dtype")
    return torch.cat([_flat(part) for part in parts])


def _sizes(name: str, parts: Tensors, ranks: int) -> Shape:
    if len(parts) != ranks:
        raise ValueError(f"{name} must hold a tensor for each of {ranks} ranks, not {len(parts)}")
    return tuple([part.numel() for part in parts])


class _Target:
    """Outputs as one flat tensor: the output itself where that can be, or one to copy from."""

    def __init__(self, parts: Tensors) -> None:
        self._parts = [_plain(part) for part in parts]
        first = self._parts[0]
        self._is_own = len(parts) == 1 and first.is_contiguous()
        if self._is_own:
            self.flat = first.view(-1)
            return
        for part in self._parts:
            require_writable(
                "each output", check_tensor("each output", part, dtypes=(first.dtype,))
            )
        self.flat = first.new_empty(sum(part.numel() for part in parts))

    def __enter__(self) -> Tensor:
        return self.flat

    def __exit__(self, error: object, *_: object) -> None:
        if error is None and not self._is_own:
            shards = self.flat.split([part.numel() for part in self._parts])
            for part, shard in zip(self._parts, shards, strict=True):
                part.copy_(shard.view(part.shape))


def all_reduce(context: Context, tensors: Tensors) -> None:
    for x in map(_plain, tensors):
        context.run(ALL_REDUCE, x, x, ReduceOptions(context.reduce_op))


def broadcast(context: Context, tensors: Tensors) -> None:
    (x,) = map(_plain, tensors)
    context.run(BROADCAST, x, x, RootOptions(context.root))


def _gather_to_all(context: Context, parts: Tensors, x: Tensor, sizes: Shape) -> None:
    with _Target(parts) as whole:
        context.run(TOKEN_ALL_GATHER, _flat(x), whole, TokenOptions(sizes))


def all_gather(context: Context, outputs: Sequence[Tensors], inputs: Tensors) -> None:
    (parts,), (x,) = outputs, inputs
    _gather_to_all(context, parts, x, _sizes("the output list", parts, context.group.size()))


def all_gather_coalesced(context: Context, by_rank: Sequence[Tensors], inputs: Tensors) -> None:
    for parts, x in zip(zip(*by_rank, strict=True), inputs, strict=True):
        all_gather(context, [parts], [x])


def all_gather_single(context: Context, output: Tensor, x: Tensor) -> None:
    with _Target([output]) as whole:
        context.run(ALL_GATHER_INTO_TENSOR, _flat(x), whole, GatherOptions(dim=0))


def all_gather_each(context: Context, outputs: Tensors, inputs: Tensors) -> None:
    for output, x in zip(outputs, inputs, strict=True):
        all_gather_single(context, output, x)


def _reduce_shards(context: Context, output: Tensor, whole: Tensor, sizes: Shape) -> None:
    """An average of floats is a sum in fp32, which kernels have, and is rounded once."""
    with _Target([output]) as own:
        if context.reduce_op != "AVG" or whole.dtype not in FLOATS:
            context.run(TOKEN_REDUCE_SCATTER, whole, own, ScatterOptions(sizes, context.reduce_op))
            return
        check_tensor("output", own, dtypes=(whole.dtype,))
        total = own if own.dtype == torch.float32 else torch.empty_like(own, dtype=torch.float32)
        context.run(TOKEN_REDUCE_SCATTER, whole.float(), total, ScatterOptions(sizes))
        torch.div(total, len(sizes), out=own)


def reduce_scatter(context: Context, outputs: Tensors, inputs: Sequence[Tensors]) -> None:
    (output,), (parts,) = outputs, inputs
    sizes = _sizes("the input list", parts, context.group.size())
    _reduce_shards(context, output, _joined(parts), sizes)


def reduce_scatter_single(context: Context, output: Tensor, x: Tensor) -> None:
    ranks = context.group.size()
    if x.numel() != ranks * output.numel():
        raise ValueError(
            f"input must have {ranks} times the output's {output.numel()} elements, not {x.numel()}"
        )
    _reduce_shards(context, output, _flat(x), (output.numel(),) * ranks)


def reduce_scatter_each(context: Context, outputs: Tensors, inputs: Tensors) -> None:
    for output, x in zip(outputs, inputs, strict=True):
        reduce_scatter_single(context, output, x)


def _only_root(context: Context, size: int) -> Shape:
    ranks = context.group.size()
    check_root("the root", context.root, ranks)
    return tuple([size if rank == context.root else 0 for rank in range(ranks)])


def reduce(context: Context, tensors: Tensors) -> None:
    """A reduce-scatter in which the root owns everything. Other ranks' tensors stay as they are."""
    (x,) = tensors
    output = x if context.group.rank() == context.root else x.new_empty(0)
    _reduce_shards(context, output, _flat(x), _only_root(context, x.numel()))


def _trade(context: Context, parts: Tensors, whole: Tensor, sent: Shape, received: Shape) -> None:
    """Always with splits, since a rank cannot know whether the others' parts are even."""
    with _Target(parts) as output:
        context.run(ALL_TO_ALL, whole, output, SplitOptions(sent, received))


def gather(context: Context, outputs: Sequence[Tensors], inputs: Tensors) -> None:
    (x,), ranks = inputs, context.group.size()
    parts: Tensors = [x.new_empty(0)]
    received = (0,) * ranks
    if context.group.rank() == context.root:
        (parts,) = outputs
        received = _sizes("the output list", parts, ranks)
    _trade(context, parts, _flat(x), _only_root(context, x.numel()), received)


def gather_single(context: Context, output: Tensor, x: Tensor) -> None:
    is_root = context.group.rank() == context.root
    received = (x.numel() if is_root else 0,) * context.group.size()
    parts = [output if is_root else x.new_empty(0)]
    _trade(context, parts, _flat(x), _only_root(context, x.numel()), received)


def scatter(context: Context, outputs: Tensors, inputs: Sequence[Tensors]) -> None:
    (output,), ranks = outputs, context.group.size()
    whole, sent = output.new_empty(0), (0,) * ranks
    if context.group.rank() == context.root:
        (parts,) = inputs
        sent = _sizes("the input list", parts, ranks)
        whole = _joined(parts)
    _trade(context, outputs, whole, sent, _only_root(context, output.numel()))


def all_to_all(context: Context, outputs: Tensors, inputs: Tensors) -> None:
    ranks = context.group.size()
    sent, received = (
        _sizes("the input list", inputs, ranks),
        _sizes("the output list", outputs, ranks),
    )
    _trade(context, outputs, _joined(inputs), sent, received)


def _elements(name: str, x: Tensor, split_sizes: Sequence[int], ranks: int) -> Shape:
    """The elements in each rank's part of `x`."""
    rows = rows_of(name, x.shape)
    counts = tuple(split_sizes) or (equal_parts(name, rows, 0, ranks),) * ranks
    if sum(counts) != rows:
        raise ValueError(f"{name} has {rows} rows, but the sum of its split sizes is {sum(counts)}")
    width = math.prod(x.shape[1:])
    return tuple([count * width for count in counts])


def all_to_all_single(
    context: Context,
    output: Tensor,
    x: Tensor,
    output_split_sizes: Sequence[int],
    input_split_sizes: Sequence[int],
) -> None:
    ranks = context.group.size()
    sent = _elements("input", x, input_split_sizes, ranks)
    _trade(
        context, [output], _flat(x), sent, _elements("output", output, output_split_sizes, ranks)
    )


def send(context: Context, tensors: Tensors, dst: int) -> None:
    (x,) = map(_plain, tensors)
    eager.run(SEND, context.group, None, (x, x), (), PeerOptions(dst))


def recv(context: Context, tensors: Tensors, src: int) -> None:
    (x,) = map(_plain, tensors)
    context.run(RECV, x, x, PeerOptions(src))
