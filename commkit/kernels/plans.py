"""From a call to a launch, as pure functions. The driver and the simulator run the same plans."""

import itertools
from dataclasses import dataclass, replace

import torch

from commkit.call import FLOATS, Call, FusionSpec, Kind, QuantSpec, ceil_div, round_up
from commkit.errors import UnsupportedError
from commkit.fusion import FusionOp
from commkit.kernels import shapes
from commkit.kernels.kernel import PACKET_BYTES, WARP, Kernel, Shape
from commkit.kernels.shapes import Hardware
from commkit.memory.layout import Layout, Pool

_NO_POOL = Pool(channels=1 << 20, slot_bytes=0, controls=0, mailboxes=0)
_NO_FUSION = FusionSpec(FusionOp.NONE)


@dataclass(frozen=True)
class Target:
    """A group as its kernels see it."""

    ranks: int
    hardware: Hardware
    layout: Layout | None = None  # None for kernels that exchange nothing
    multicast: bool = False


@dataclass(frozen=True)
class Shard:
    begin: int
    end: int
    first_row: int = 0


@dataclass(frozen=True)
class Plan:
    call: Call
    kernel: Kernel
    blocks: int
    pool: Pool
    rows: int
    columns: int
    shards: tuple[Shard, ...]  # in rank order
    run: int = 0

    @property
    def tiles_per_epoch(self) -> int:
        """A step costs a fence, and more tiles to a step cost cache."""
        if self.kernel.is_staged:
            return 2 * self.pool.slot_bytes // self.kernel.tile_bytes
        return max(1, min(self.pool.slot_bytes, 32 << 10) // self.kernel.tile_bytes)


def why_no_float_sum(call: Call) -> str | None:
    if call.reduce_op != "SUM":
        return f"it only sums, and the call asks for {call.reduce_op}"
    if (call.adds or call.fusion) and call.dtype not in FLOATS:
        return f"it computes on fp16, bf16 and fp32, not {call.dtype}"
    return None


def plan(call: Call, algorithm: str, target: Target) -> Plan:
    """The one launch that serves a call with elements. UnsupportedError says why there is none."""
    if reason := why_no_float_sum(call):
        raise UnsupportedError(reason)
    if call.kind == Kind.QK_NORM:
        return _qk_norm(call, target)
    if algorithm == "direct":
        return _direct(call, target)
    if call.kind == Kind.REDUCE and not (call.fusion and call.fusion.sharded):
        return _all_reduce(call, algorithm, target)
    if call.kind == Kind.ALL_TO_ALL and algorithm == "staged":
        return _staged_all_to_all(call, target)
    return _by_shards(call, target)


def local_plan(call: Call, hardware: Hardware, epilogue: str | None = None) -> Plan:
    """The call's source and epilogue with no exchange between them."""
    return _all_reduce(call, "none", Target(1, hardware), epilogue)


def local_qk_plans(call: Call, hardware: Hardware) -> list[Plan]:
    """One launch that writes this rank's sums of squares, and one that applies the totals."""
    return [_qk_norm(call, Target(1, hardware), which_pass) for which_pass in (1, 2)]


def _pack(dtype: torch.dtype) -> int:
    return PACKET_BYTES // dtype.itemsize


def _quant_constants(quant: QuantSpec, dtype: torch.dtype) -> dict[str, int | torch.dtype]:
    if quant.name == "nvfp4":
        return {"kScaleRows": quant.scale_rows}
    if quant.name != "fp8_per_group":
        return {}
    if quant.group_size not in [_pack(dtype) << shift for shift in range(6)]:
        raise UnsupportedError(f"a group of {quant.group_size} is not 1, 2, 4 ... 32 packets")
    return {
        "kGroup": quant.group_size,
        "kPowerOfTwo": quant.power_of_two,
        "kColumnMajor": quant.column_major,
    }


def _kernel(
    call: Call,
    target: Target,
    name: str,
    shape: Shape | None,
    *,
    protocol: tuple[str, ...] = (),
    epilogue: str | None = None,
) -> Kernel:
    """Joins the parts that the call's fusion asks for. Sizes are the caller's to fill in."""
    if shape is None:
        raise UnsupportedError(f"a row of {call.columns} does not fit one block")
    fusion = call.fusion or _NO_FUSION
    extras: dict[str, int | torch.dtype] = {}
    if fusion.moe:
        extras |= {"ExpertWeight": fusion.moe.weight_dtype, "ExpertIndex": fusion.moe.index_dtype}
    if fusion.quant:
        extras |= _quant_constants(fusion.quant, call.dtype)
    if fusion.sharded:
        extras["kKeepReduced"] = fusion.keep_reduced
    if fusion.op == FusionOp.AG_DUAL_RMS_NORM and any(w % _pack(call.dtype) for w in call.widths):
        raise UnsupportedError(f"norms of widths {call.widths} end inside a packet")
    epilogues = {FusionOp.NONE: "store", FusionOp.AG_DUAL_RMS_NORM: "dual_rms_norm"}
    parts = (
        f"transport/{'multicast' if target.multicast else 'unicast'}",
        f"source/{fusion.moe.name if fusion.moe else 'load'}",
        *protocol,
        f"quant/{fusion.quant.name if fusion.quant else 'none'}",
        f"epilogue/{epilogue or epilogues.get(fusion.op, 'rms_norm')}",
    )
    return Kernel(name, parts, call.dtype, target.ranks, 1, shape, 1, False, tuple(extras.items()))


def _launch(
    call: Call, target: Target, kernel: Kernel, columns: int, shards: list[Shard], run: int = 0
) -> Plan:
    pool = target.layout.pool_for(kernel.tile_bytes) if target.layout else _NO_POOL
    if target.layout and kernel.is_staged:
        staging = target.layout.staging
        pool = staging if kernel.tile_bytes <= 2 * staging.slot_bytes else None
    if pool is None:
        raise UnsupportedError(f"a tile of {kernel.tile_bytes} bytes does not fit a channel")
    shape, hardware = kernel.shape, target.hardware
    rows = max(ceil_div(shard.end - shard.begin, columns) for shard in shards)
    most = hardware.most_blocks(shape.blocks_per_sm, pool.channels)
    if shape.cluster > 1 and rows * shape.cluster > most:
        raise UnsupportedError("the workspace has too few channels for a cluster a row")
    blocks = shapes.blocks_for(rows, most) * shape.cluster
    edges = [columns, run, *(edge for shard in shards for edge in (shard.begin, shard.end))]
    ragged = any(edge % _pack(kernel.dtype) for edge in edges)
    shape = replace(shape, one_row=shape.one_row and rows <= most)
    kernel = replace(kernel, shape=shape, shards=len(shards), ragged=kernel.ragged or ragged)
    # Beside a larger kernel, the next one's waiting blocks would only take up SMs.
    is_small = shape.one_row and blocks * shape.threads <= hardware.sms * 256
    kernel = replace(kernel, signals_early=hardware.signals_early and is_small)
    return Plan(call, kernel, blocks, pool, rows, columns, tuple(shards), run)


def _packet_choices(call: Call, protocol: str, target: Target) -> list[int]:
    """Two-shot on fewer packets than ranks leaves mailboxes unused, so it needs larger channels."""
    if protocol not in ("two_shot", "staged") or target.layout is None:
        return shapes.packet_choices()
    may_be_sparse = not call.fusion or call.rows <= target.layout.pools[1].channels
    least = 1 if protocol == "two_shot" and may_be_sparse else target.ranks
    return shapes.packet_choices(least, target.ranks)


def _all_reduce(call: Call, protocol: str, target: Target, epilogue: str | None = None) -> Plan:
    ranks, pack, staged = target.ranks, _pack(call.dtype), protocol == "staged"
    choices = _packet_choices(call, protocol, target)
    fan = {"one_shot": ranks, "two_shot": 2}.get(protocol, 1)

    def with_shape(shape: Shape | None) -> Plan:
        name, parts = ("staged", ()) if staged else ("all_reduce", (f"protocol/{protocol}",))
        kernel = _kernel(call, target, name, shape, protocol=parts, epilogue=epilogue)
        held = kernel.shape.packets
        boxes = {"one_shot": held * ranks, "two_shot": held + round_up(held, ranks), "staged": held}
        columns = call.columns if call.fusion else kernel.shape.row_packets * pack
        kernel = replace(kernel, boxes=boxes.get(protocol, 2 * held))
        return _launch(call, target, kernel, columns, [Shard(0, call.numel)])

    if not call.fusion:
        return with_shape(shapes.flat_shape(target.hardware, call.numel // pack, choices, fan))
    row = target.hardware, call.rows, ceil_div(call.columns, pack), choices
    try:
        # A cluster has room for two reductions, and the dual norm may take three.
        return with_shape(shapes.row_shape(*row, may_cluster=not (call.widths or staged)))
    except UnsupportedError:
        return with_shape(shapes.row_shape(*row, may_cluster=False))


def _by_shards(call: Call, target: Target) -> Plan:
    ranks, fusion = target.ranks, call.fusion
    dtype = call.dtype if call.adds or fusion else torch.uint8
    scale, pack = call.dtype.itemsize // dtype.itemsize, _pack(dtype)
    sizes = [size * scale for size in call.sizes()]
    choices = shapes.packet_choices()
    if fusion:
        row_packets = ceil_div(call.columns, pack)
        shape = shapes.row_shape(target.hardware, max(call.counts), row_packets, choices, False)
    else:
        shape = shapes.flat_shape(target.hardware, max(sizes) // pack, choices, ranks)

    names = {Kind.SCATTER: "reduce_scatter", Kind.GATHER: "all_gather", Kind.REDUCE: "sharded_norm"}
    name = "interleave" if call.run else names.get(call.kind, "all_to_all")
    kernel = _kernel(call, target, name, shape)
    boxes = ranks * kernel.shape.packets
    if fusion and fusion.sharded:
        boxes *= 2 + fusion.keep_reduced
    if call.kind != Kind.SCATTER:
        boxes += ceil_div(boxes, 4)  # the escape_masks of csrc/transport/mailbox.cuh

    if call.run:
        shards = [Shard(0, sizes[0])]
    else:
        ends, last_rows = itertools.accumulate(sizes), itertools.accumulate(call.counts)
        parts = zip(sizes, ends, call.counts, last_rows, strict=True)
        shards = [Shard(end - size, end, last - count) for size, end, count, last in parts]
    columns = call.columns if fusion else kernel.shape.row_packets * pack
    kernel = replace(kernel, dtype=dtype, boxes=boxes)
    return _launch(call, target, kernel, columns, shards, call.run * scale)


def _staged_all_to_all(call: Call, target: Target) -> Plan:
    ranks, size = target.ranks, call.nbytes // target.ranks
    shape = Shape(128, max(1, 8 // ranks), blocks_per_sm=4, streamed=True)
    boxes = ranks * shape.packets
    kernel = Kernel("staged_all_to_all", (), torch.uint8, ranks, ranks, shape, boxes, False)
    shards = [Shard(rank * size, (rank + 1) * size) for rank in range(ranks)]
    return _launch(call, target, kernel, shape.row_packets * PACKET_BYTES, shards)


def _direct(call: Call, target: Target) -> Plan:
    ranks, pack = target.ranks, _pack(call.dtype)
    shape = Shape(256, max(1, 8 // ranks), blocks_per_sm=3)
    columns = shape.row_packets * pack
    size = ceil_div(call.numel, ranks * WARP * pack) * WARP * pack
    edges = [min(rank * size, call.numel) for rank in range(ranks + 1)]
    kernel = Kernel("direct", (), call.dtype, ranks, ranks, shape, ranks, False)
    return _launch(call, target, kernel, columns, [Shard(*e) for e in itertools.pairwise(edges)])


def _qk_norm(call: Call, target: Target, which_pass: int = 0) -> Plan:
    pack = _pack(call.dtype)
    pieces = sum(ceil_div(width, WARP * pack) for width in call.widths)
    shape = shapes.qk_shape(target.hardware, call.rows, pieces, target.ranks)
    if shape is None:
        raise UnsupportedError(f"rows of {call.widths} do not fit one block")
    ragged = any(width % pack for width in call.widths)
    extras = (("kPass", which_pass),)
    kernel = Kernel("qk_norm", (), call.dtype, target.ranks, 1, shape, 1, ragged, extras)
    # Its shard counts tokens, so where that ends says nothing of packets.
    launch = _launch(call, target, kernel, shape.tokens, [Shard(0, call.rows)])
    return replace(launch, kernel=replace(launch.kernel, ragged=ragged))
