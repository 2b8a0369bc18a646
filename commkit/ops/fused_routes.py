"""The routes of the fused ops. That of a kind checks and binds each size as it comes."""

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, ClassVar

from torch import Tensor

from commkit.call import Layout, Place, Runner, Shape
from commkit.checks import require_shape
from commkit.dense import allocator
from commkit.dispatch.eager import MAX_SIZES, Bind
from commkit.fusions.params import FusionParams
from commkit.ops.base import Described, Function
from commkit.ops.fused_base import FusedOp, counts_of
from commkit.ops.fused_kinds import Kinds
from commkit.ops.fused_wrapper import Wrapper
from commkit.outputs import allocators
from commkit.records import map_tensors, signature


class RoutedOp(FusedOp):
    kinds: ClassVar = Kinds(*(name for name in FusionParams._fields if name != "quant"))

    def key(self, x: object, rank: int, p: FusionParams, early: object, out: object) -> Hashable:
        is_split = self.scatters or self.gathers or p.residual_reduce_scattered
        kind = self.kinds.of(x, p, out, is_split)
        return kind or (signature(x), signature(p), out is None or signature(out)), rank, early

    def wrap(self, described: Described, run: Runner, rank: int, *args: Any) -> Function:
        (_, device, layouts), wrapper = described, Wrapper(self.output, described, rank, args)
        fused = wrapper.around(layouts, allocators(layouts, device), run)
        return lambda x, rank, params, early, out: fused(x, params, out)

    def route(self, described: Described, bind: Bind, place: Place, *args: Any) -> Function:
        (like, device, _), (x, _, params, _, out) = described, args
        if not self.kinds.of(x, params, out, bool(like.counts)):
            return super().route(described, bind, place, *args)
        wrapper = Wrapper(self.output, described, place.rank, args)
        names, inner = self.epilogue(params).outputs(params), tuple(x.shape[1:])
        quant = params.quant and map_tensors(params.quant, lambda scale: scale.to("meta"))

        @lru_cache(MAX_SIZES)
        def unsplit(length: int) -> Function:
            call = like.resized(math.prod(shape := (length, *inner)) // like.columns)
            if quant:
                new = allocators(layouts := self.layouts(call, names, quant, shape, shape), device)
            else:  # all are like the input
                layouts = dict.fromkeys(names, layout := Layout(shape, call.dtype))
                new = dict.fromkeys(names, allocator(layout, device))
            return wrapper.around(layouts, new, bind(call, (shape,)))

        if not like.counts:
            unsplit(len(x))
            return lambda x, rank, params, early, out: unsplit(x.shape[0])(x, params, out)

        @lru_cache(MAX_SIZES)
        def split(
            shape: Shape, residual: Shape | None, total: int, given: Shape | None
        ) -> Function:
            rows = int(total or sum(given or ())) if self.gathers else shape[0]
            call = like.resized(rows, counts_of(rows, place.size, given))
            self.check_rows(call, place.rank, shape[0], total, given)
            own = call.counts[place.rank], call.columns
            if residual is not None:
                require_shape("residual", residual, own)
            layouts = self.layouts(call, names, quant, (rows, call.columns), own)
            return wrapper.around(layouts, allocators(layouts, device), bind(call, (shape,)))

        def sized(x: Tensor, p: FusionParams) -> Function:
            residual = None if p.residual is None else p.residual.shape
            return split(x.shape, residual, p.total_num_tokens, self.given_counts(p))

        sized(x, params)
        return lambda x, rank, params, early, out: sized(x, params)(x, params, out)
