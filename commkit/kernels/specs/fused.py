"""The kernels of the fused collectives: those of a plain op, between a source and an epilogue."""

from ctypes import Structure
from typing import Any

from torch import Tensor

from commkit.core.call import NO_QUANTISER, NO_SOURCE, Call, KernelPart
from commkit.core.tensors import address
from commkit.core.wire import has_int8_wire
from commkit.fusions.epilogues import EPILOGUES
from commkit.fusions.operands import OPERAND_NAMES, options_of, own_add_in
from commkit.fusions.sources import MoeFinalize
from commkit.kernels.kernel import Kernel
from commkit.kernels.plans import Filler, KernelSpec, Launch, Target, pipeline, with_escape_masks
from commkit.kernels.specs.common import shard_tiling
from commkit.kernels.specs.int8_wire import Int8AllReduceSpec

_INT8 = Int8AllReduceSpec()
_SLOTS = {name: slot for slot, name in enumerate(OPERAND_NAMES)}
_ADD_IN, _MOE_ROWS, _MOE_WEIGHTS = _SLOTS["add_in"], _SLOTS["moe_rows"], _SLOTS["moe_weights"]


def _set_table(args: Structure, rows: Tensor, weights: Tensor) -> None:
    if rows.dim() == 3:  # MoeReduce has each expert's rows
        args.terms, args.table_rows, args.table_columns = rows.shape
    else:
        args.table_rows, args.table_columns = rows.shape
        args.terms = weights.shape[1]


class FusedSpec(KernelSpec):
    def __init__(self, plain: KernelSpec) -> None:
        self._plain = plain

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        return self._plain.kernel(largest, protocol, target)

    def filler(self, launch: Launch) -> Filler:
        """A step of a composition has only some of the parts that the call's options name."""
        call, args = launch.call, launch.args
        assert call.fusion
        options, epilogue = options_of(call), EPILOGUES[call.fusion.epilogue]
        epilogue.set_numbers(args, call)
        pointers = {"tensor": "input", **epilogue.pointers}
        if options.quant and call.fusion.quantiser != NO_QUANTISER:
            is_scatter = call.op == "fused_reduce_scatter"
            rows = call.counts[launch.rank] if is_scatter else call.rows
            options.quant.set_arguments(args, rows, call.widths[0] if call.widths else call.columns)
            pointers |= {f"out.{name}": name for name in options.quant.outputs}
            if hasattr(args, "given_scale"):
                pointers["quant_scale"] = "given_scale"
        has_source = call.fusion.source != NO_SOURCE
        if has_source:
            args.routed_scale = options.routed_scale
            pointers |= {"moe_rows": "table", "moe_weights": "expert_weights"}
            if options.moe == MoeFinalize.name:
                pointers["moe_indices"] = "expert_indices"
        slots = [(_SLOTS[name], pointer) for name, pointer in pointers.items()]
        takes_add_in = "add_in" in pointers

        def fill(*operands: Any) -> None:
            for slot, pointer in slots:
                x = operands[slot]
                setattr(args, pointer, 0 if x is None else x.data_ptr())
            if takes_add_in and operands[_ADD_IN] is not None:
                add_in = own_add_in(call, launch.rank, operands[_ADD_IN])
                args.add_in = address(add_in)
                args.adds_one_row = add_in is not None and add_in.numel() == call.columns
            if has_source:
                _set_table(args, operands[_MOE_ROWS], operands[_MOE_WEIGHTS])

        return fill


class FusedAllReduceSpec(FusedSpec):
    def protocols(self, call: Call) -> tuple[str, ...]:
        if has_int8_wire(call):
            return _INT8.protocols(call)
        return () if call.counts else ("one_shot", "two_shot", "staged")

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        if has_int8_wire(largest):
            return _INT8.kernel(largest, protocol, target)
        if not (largest.fusion and largest.fusion.sharded):
            return super().kernel(largest, protocol, target)
        keeps_reduced, ranks = largest.fusion.keep_reduced, target.ranks
        tiling = shard_tiling(largest, target)
        own = KernelPart("kernels/all_reduce_sharded", (("kKeepReduced", keeps_reduced),))
        exchanges = 3 if keeps_reduced else 2
        boxes = with_escape_masks(exchanges * ranks * tiling.packets)
        parts = pipeline(largest, target, own)
        return Kernel(parts, largest.dtype, ranks, shards=ranks, tiling=tiling, boxes=boxes)
