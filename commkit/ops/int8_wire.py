"""A sum over the int8 wire, as local passes around collectives that only move bytes."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from commkit.core.call import Call, Runner
from commkit.core.numerics import reduce_in_order
from commkit.core.op import Composition, Site
from commkit.core.shapes import ceil_div
from commkit.core.wire import BLOCK, WireStep, shard_bytes

_LARGEST_CODE = 127


def over_an_int8_wire(call: Call) -> Composition:
    """Two ranks trade all their blocks. More ranks each sum a shard, and send that round."""
    ranks, blocks = call.ranks, call.rows * ceil_div(call.columns, BLOCK)
    shards = 1 if ranks == 2 else ranks
    each = ceil_div(blocks, shards)
    gather = Call("token_all_gather", torch.uint8, ranks, ranks, shard_bytes(each), (1,) * ranks)
    parts = [gather] if ranks == 2 else [gather, gather.part("all_to_all_single")]

    def build(site: Site, gather_sums: Runner, trade: Runner | None = None) -> Runner:
        encode = site.local_kernel(call, "int8_encode") or partial(_encode, call)
        add = trade and (site.local_kernel(call, "int8_add") or _add)
        decode = site.local_kernel(call, "int8_decode") or partial(_decode, call)

        def run(x: Tensor, out: Tensor) -> None:
            wire = x.new_empty((ranks, gather.columns), dtype=torch.uint8)
            own = wire[site.rank : site.rank + 1]
            if trade and add:
                addends = torch.empty_like(wire)
                encode(x, wire, WireStep(shards * each, each))
                trade(wire, addends)
                add(addends, own, WireStep(each, each, addends=ranks))
            else:
                encode(x, own, WireStep(blocks, each))
            gather_sums(own, wire)
            decode(wire, out, WireStep(blocks, each, addends=ranks // shards))

        return run

    return Composition(parts, build, passes=1 + len(parts))


def _fields(wire: Tensor, each: int) -> tuple[Tensor, Tensor]:
    """The codes and the scales, as [shards, each, 128] and [shards, each, 1]."""
    codes, scales = wire[:, : each * BLOCK], wire[:, each * BLOCK : each * (BLOCK + 4)]
    return codes.view(torch.int8).unflatten(1, (each, BLOCK)), scales.view(torch.float32)[..., None]


def _write(blocks: Tensor, wire: Tensor, each: int) -> None:
    codes, scales = _fields(wire, each)
    blocks = blocks.view(codes.shape)
    largest = blocks.abs().amax(-1, keepdim=True)
    # By a tensor, since on a GPU torch divides by a Python number with a rounded reciprocal.
    scale = largest / largest.new_full((), _LARGEST_CODE)
    scales.copy_(scale.masked_fill_(~largest.isfinite(), torch.nan))
    rounded = (blocks / scale).round_().clamp_(-_LARGEST_CODE, _LARGEST_CODE)
    codes.copy_(rounded.masked_fill_(~(scale > 0), 0))


def _read(wire: Tensor, step: WireStep) -> Tensor:
    codes, scales = _fields(wire, step.shard_blocks)
    return reduce_in_order((codes * scales).view(step.addends, -1, BLOCK).unbind())


def _encode(call: Call, x: Tensor, wire: Tensor, step: WireStep) -> None:
    rows = x.view(call.rows, call.columns).float()
    blocks = pad(rows, (0, -call.columns % BLOCK)).view(-1, BLOCK)
    _write(pad(blocks, (0, 0, 0, step.blocks - len(blocks))), wire, step.shard_blocks)


def _add(addends: Tensor, wire: Tensor, step: WireStep) -> None:
    _write(_read(addends, step), wire, step.shard_blocks)


def _decode(call: Call, wire: Tensor, out: Tensor, step: WireStep) -> None:
    rows = _read(wire, step)[: step.blocks].view(call.rows, -1)
    out.view(call.rows, call.columns).copy_(rows[:, : call.columns])
