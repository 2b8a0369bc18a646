"""The ops that move or reduce tensors."""

import functools
import heapq
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

_BITWISE = {"BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}
_ARITHMETIC = {"SUM": operator.add, "AVG": operator.add, "PRODUCT": operator.mul}
_ORDERS = {"MIN": torch.minimum, "MAX": torch.maximum}


def _as_int8_carries_it(x: Tensor) -> Tensor:
    blocks = []
    for v in torch.atleast_1d(x).detach().float().split(128, -1):
        s = v.abs().amax(-1, keepdim=True) / v.new_tensor(127)
        q = (v / s).round().clamp(-127, 127)
        blocks.append(torch.where(s.isfinite(), torch.where(s == 0, 0, s * q + 0.0), torch.nan))
    return torch.cat(blocks, -1).view(x.shape)


def all_reduce(
    inputs: Sequence[Tensor], op: ReduceOp.RedOpType = ReduceOp.SUM, *, wire: str = "full"
) -> Tensor:
    if wire == "int8" and len(inputs) > 1 and inputs[0].numel():
        total = all_reduce([_as_int8_carries_it(x) for x in inputs])
        return (total if len(inputs) == 2 else _as_int8_carries_it(total)).to(inputs[0].dtype)
    dtype, combine = inputs[0].dtype, (_BITWISE | _ARITHMETIC | _ORDERS)[op.name]
    terms = [x.detach() for x in inputs]
    if dtype.is_complex and combine is operator.add:
        real, imaginary = [x.real for x in terms], [x.imag for x in terms]
        return torch.complex(all_reduce(real, op), all_reduce(imaginary, op))
    is_whole = not dtype.is_floating_point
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
    merged_parts, lse_parts = (x.tensor_split(len(outputs), 1) for x in results)
    return list(zip(merged_parts, lse_parts, strict=True))


def sharded_argmax(logits: Sequence[Tensor], vocab_starts: Sequence[int]) -> tuple[Tensor, Tensor]:
    shards = sorted(zip(vocab_starts, logits, strict=True), key=lambda shard: shard[0])
    indices = torch.cat([start + torch.arange(x.shape[1], device=x.device) for start, x in shards])
    values, columns = torch.cat([x for _, x in shards], 1).max(1)
    return values.float(), indices[columns]


def sharded_topk(
    logits: Sequence[Tensor], k: int, vocab_starts: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    shards = sorted(zip(vocab_starts, logits, strict=True), key=lambda shard: shard[0])
    indices = [start + column for start, x in shards for column in range(x.shape[1])]
    whole = torch.cat([x for _, x in shards], 1).double()
    values = whole.new_full((len(whole), k), -torch.inf, dtype=torch.float32)
    found = torch.full_like(values, -1, dtype=torch.int64)
    for token, row in enumerate(whole.tolist()):
        keys = [(math.isnan(x), 0 if math.isnan(x) else x) for x in row]
        best = heapq.nlargest(k, range(len(row)), key=keys.__getitem__)  # it is stable
        values[token, : len(best)] = whole[token, best]
        found[token, : len(best)] = found.new_tensor([indices[column] for column in best])
    return values, found, whole.logsumexp(1).float()
