"""The routes of the fused ops. That of a kind checks and binds each size as it comes."""

import operator
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from torch import Tensor

from commkit.call import Place, Shape
from commkit.checks import require_shape, row_counts
from commkit.dispatch.eager import MAX_SIZES, Bind
from commkit.fusions.epilogues import WEIGHTS
from commkit.fusions.params import FusedOutput, FusionParams
from commkit.ops.base import Described, Function
from commkit.ops.fused_base import FusedOp, counts_of
from commkit.ops.fused_kinds import Kinds
from commkit.ops.fused_wrapper import Wrapper
from commkit.records import Record, tensors_of


def _shapes_getter(like: Record, *others: str) -> Callable[[object], Hashable]:
    paths = [*others, *(f"{path}.shape" for path in tensors_of(like) if path not in WEIGHTS)]
    return operator.attrgetter(*paths) if paths else type


class RoutedOp(FusedOp):
    kinds: ClassVar = Kinds(*FusionParams._fields)

    def key(
        self, x: Tensor | None, rank: int, p: FusionParams, early: object, out: FusedOutput | None
    ) -> Hashable:
        return self.kinds.of(x, p, out), rank, early

    def route(self, described: Described, bind: Bind, place: Place, *args: Any) -> Function:
        like, (x, _, params, _, out) = described.call, args
        wrapper = Wrapper(self.output, described, place.rank, args)
        given = [] if out is None else list(tensors_of(out))
        of_params = _shapes_getter(params, "total_num_tokens")
        of_out, known = _shapes_getter(out or FusedOutput()), dict[Hashable, Function]()

        def bind_size(x: Tensor, p: FusionParams, out: object, counts: Shape | None) -> Function:
            shape = tuple(x.shape) if p.moe is None else p.moe.check_rows()
            if p.moe is not None and x is not None:
                require_shape("tensor", x.shape, shape)
            rows = self.whole_rows(shape, total := int(p.total_num_tokens), counts)
            call = like.resized(rows, like.counts and counts_of(rows, place.size, counts))
            shapes, quantised = self.result_sizes(call, place.rank, shape, p, total)
            for name, layout in quantised.items():
                shapes[name] = layout.shape
            for name in given:
                require_shape(f"out.{name}", getattr(out, name).shape, shapes[name])
            return wrapper.around(call, p, shapes, bind(call, (shape,)))

        def sized(x: Tensor, p: FusionParams, out: object) -> Function:
            counts = None if p.scattered_num_tokens is None else row_counts(p.scattered_num_tokens)
            sizes = x is None or x.shape, of_params(p), out is None or of_out(out), counts
            if (fused := known.get(sizes)) is None:
                if len(known) >= MAX_SIZES:
                    known.clear()
                fused = known[sizes] = bind_size(x, p, out, counts)
            return fused

        sized(x, params, out)
        return lambda x, rank, params, early, out: sized(x, params, out)(x, params, out)
