"""The ops that move or reduce tensors."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from commkit.core.experts import Dispatched
from commkit.fusions.quantisers import Quantiser
from commkit.reference.quantisers import quantise

_BITWISE = {"BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}
_ARITHMETIC = {"SUM": operator.add, "AVG": operator.add, "PRODUCT": operator.mul}
_ORDERS = {"MIN": torch.minimum, "MAX": torch.maximum}


def all_reduce(inputs: Sequence[Tensor], op: ReduceOp.RedOpType = ReduceOp.SUM) -> Tensor:
    dtype, combine = inputs[0].dtype, (_BITWISE | _ARITHMETIC | _ORDERS)[op.name]
    terms = [x.detach() for x in inputs]
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    if dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch has no arithmetic on these
        shift = -(2**63) if op.name in _ORDERS else 0
        wide = [(x.view(torch.int64) if x.itemsize == 8 else x.long()) + shift for x in terms]
        total = functools.reduce(combine, wide) + shift
        return total.view(dtype) if dtype.itemsize == 8 else (total % 256**dtype.itemsize).to(dtype)
    if dtype.is_floating_point and dtype != torch.float64:
        terms = [x.float() for x in terms]
    start = [torch.zeros_like(terms[0])] if combine is operator.add else []
    total = functools.reduce(combine, start + terms)
    if op.name == "AVG":
        total = torch.div(total, len(terms), rounding_mode="trunc" if is_whole else None)
    return total.to(dtype, copy=True)


def all_gather(inputs: Sequence[Tensor], dim: int = -1) -> Tensor:
    return torch.cat([torch.atleast_1d(x) for x in inputs], dim)


def all_gather_into_tensor(inputs: Sequence[Tensor]) -> Tensor:
    return all_gather(inputs, 0)


def token_all_gather(inputs: Sequence[Tensor]) -> Tensor:
    return all_gather(inputs, 0)


def token_reduce_scatter(
    inputs: Sequence[Tensor], scattered_num_tokens: Sequence[int]
) -> list[Tensor]:
    return list(all_reduce(inputs).split(list(scattered_num_tokens)))


def reduce_scatter(inputs: Sequence[Tensor], dim: int = 0) -> list[Tensor]:
    return list(all_reduce(inputs).tensor_split(len(inputs), dim))


def gather(inputs: Sequence[Tensor], dst: int, dim: int = -1) -> list[Tensor | None]:
    return [all_gather(inputs, dim) if rank == dst else None for rank in range(len(inputs))]


def recv(inputs: Sequence[Tensor], src: int) -> Tensor:
    """What a rank gets whose peer `src` sends it its input."""
    return inputs[src].clone()


def broadcast(inputs: Sequence[Tensor], src: int) -> Tensor:
    return inputs[src].clone()


def all_to_all_single(
    inputs: Sequence[Tensor], input_split_sizes: Sequence[Sequence[int]] | None = None
) -> list[Tensor]:
    """`input_split_sizes` has each rank's."""
    sizes = input_split_sizes or [[len(x) // len(inputs)] * len(inputs) for x in inputs]
    parts = [x.split(list(each)) for x, each in zip(inputs, sizes, strict=True)]
    return [torch.cat(received) for received in zip(*parts, strict=True)]


def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, scatter_heads: bool = False
) -> list[tuple[Tensor, Tensor]]:
    lses = [torch.where(lse.isposinf(), -torch.inf, lse) for lse in lses]
    largest, dtype = functools.reduce(torch.maximum, lses), outputs[0].dtype
    weighted = torch.zeros_like(outputs[0], dtype=dtype if dtype.itemsize == 8 else torch.float32)
    total = torch.zeros_like(largest)
    for output, lse in zip(outputs, lses, strict=True):
        weight, adds = torch.exp((lse - largest).double()).float(), ~lse.isneginf()
        total = torch.where(adds, total + weight, total)
        term = weight.unsqueeze(2) * output.to(weighted.dtype)
        weighted = torch.where(adds.unsqueeze(2), weighted + term, weighted)
    merged = torch.where(largest.isneginf().unsqueeze(2), 0, weighted / total.unsqueeze(2))
    results = merged.to(dtype), largest + torch.log(total.double()).float()
    if not scatter_heads:
        return [results] * len(outputs)
    return list(zip(*(x.tensor_split(len(outputs), 1) for x in results), strict=True))  # type: ignore[arg-type]


def sharded_argmax(logits: Sequence[Tensor], vocab_starts: Sequence[int]) -> tuple[Tensor, Tensor]:
    shards = sorted(zip(vocab_starts, logits, strict=True), key=lambda shard: shard[0])
    indices = torch.cat([start + torch.arange(x.shape[1], device=x.device) for start, x in shards])
    values, columns = torch.cat([x for _, x in shards], 1).max(1)
    return values.float(), indices[columns]


def _holders(ids: Tensor, num_experts: int, ranks: int) -> tuple[Tensor, Tensor]:
    """Whether each token goes to each rank, and whether it has an id that is no expert's."""
    held = torch.arange(num_experts, device=ids.device).tensor_split(ranks)
    is_bad = ~(torch.isin(ids, torch.cat(held)) | (ids == -1)).all(1)
    return torch.stack([torch.isin(ids, own).any(1) & ~is_bad for own in held], 1), is_bad


def moe_dispatch(
    inputs: Sequence[Tensor],
    expert_ids: Sequence[Tensor],
    weights: Sequence[Tensor] | None = None,
    *,
    num_experts: int,
    max_tokens: int,
    scales: Sequence[Tensor] | None = None,
    quant: Quantiser | None = None,
) -> list[Dispatched]:
    """What is unspecified is zero."""
    ranks, ids = len(inputs), [each.int() for each in expert_ids]
    routes = [_holders(each, num_experts, ranks) for each in expert_ids]
    if quant:
        inputs, scales = zip(*(quantise(x, quant) for x in inputs), strict=True)

    def delivered(rank: int, tensors: Sequence[Tensor], rest: int = 0) -> Tensor:
        rows = tensors[0].new_full((ranks, max_tokens, tensors[0].shape[1]), rest)
        for sender, (goes, _) in enumerate(routes):
            for token in goes[:, rank].nonzero()[:, 0].tolist():
                rows[sender, token] = tensors[sender][token]
        return rows.flatten(0, 1)

    def on_rank(rank: int) -> Dispatched:
        (goes, is_bad), own_ids = routes[rank], delivered(rank, ids, -1)
        return Dispatched(
            delivered(rank, inputs),
            own_ids,
            delivered(rank, weights) if weights else None,
            delivered(rank, scales) if scales else None,
            _received=(own_ids != -1).any(1).view(ranks, max_tokens).T.byte(),
            _sent=goes.byte() + 2 * is_bad.byte().unsqueeze(1),
        )

    return [on_rank(rank) for rank in range(ranks)]


def moe_combine(
    expert_outputs: Sequence[Tensor], expert_ids: Sequence[Tensor], *, num_experts: int
) -> list[Tensor]:
    """`expert_ids` are those that each rank gave to `moe_dispatch`."""
    ranks, results = len(expert_outputs), []
    for rank, ids in enumerate(expert_ids):
        goes, is_bad = _holders(ids, num_experts, ranks)
        rows = [x.tensor_split(ranks)[rank][: len(ids)] for x in expert_outputs]
        total = all_reduce([torch.where(goes[:, [r]], x, 0) for r, x in enumerate(rows)])
        results.append(torch.where(is_bad.unsqueeze(1), torch.nan, total))
    return results
