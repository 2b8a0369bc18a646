"""From a fused op's arguments to its runner's operands, and on to its result."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from commkit.call import Call, Layout, Runner, Shape
from commkit.dense import allocate_on, dense, is_dense
from commkit.fusions.epilogues import WEIGHTS
from commkit.fusions.params import FusedOutput, FusionParams
from commkit.ops.base import Described, Function
from commkit.ops.fused_kinds import of_output
from commkit.outputs import Outputs, filled, write_test
from commkit.records import map_tensors, tensors_of

Shapes = Mapping[str, Shape]
Args = tuple[Tensor | None, int, FusionParams, bool | None, FusedOutput | None]  # of a fused op


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.view(-1, x.shape[-1])


def _own_rows(add_in: Tensor | None, counts: Shape, rank: int) -> slice | None:
    """This rank's part of an `add_in` that has every rank's rows."""
    if add_in is None or not counts or add_in.dim() != 2 or len(add_in) == counts[rank]:
        return None
    return slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def _as_runners_take(params: FusionParams, own_rows: slice | None, wide: bool) -> FusionParams:
    """`params` itself if nothing has to change."""
    if own_rows and params.add_in is not None:
        params = replace(params, add_in=params.add_in[own_rows])
    for name in WEIGHTS if wide else ():
        if (weight := getattr(params, name)) is not None and weight.dtype != torch.float32:
            params = replace(params, **{name: weight.float()})
    params = map_tensors(params, dense)
    for name in ("residual", "add_in"):
        if (x := getattr(params, name)) is not None and x.dim() != 2:
            params = replace(params, **{name: _as_matrix(x)})  # type: ignore[arg-type]
    if params.quant and (quant := map_tensors(params.quant, Tensor.float)) is not params.quant:
        params = replace(params, quant=quant)
    return params


def _getter(*paths: str) -> Callable[[object], tuple[Tensor, ...]]:
    """`attrgetter`, but with a tuple for any number of paths."""
    if len(paths) > 1:
        return operator.attrgetter(*paths)
    return lambda record: tuple([operator.attrgetter(path)(record) for path in paths])


class Wrapper:
    """For the calls of one kind. It holds no tensor."""

    def __init__(self, output: type[FusedOutput], like: Described, rank: int, args: Args) -> None:
        (call, self._device, self._layouts), (x, _, params, _, out) = like, args
        self._output, self._wide, self._rank = output, call.wide_weights, rank
        given = {} if out is None else tensors_of(out)
        self._fits = (
            (out is None if x is None else x.dim() == 2 and dense(x) is x)
            and _as_runners_take(params, None, self._wide) is params
            and all(is_dense(y) and not y.requires_grad for y in given.values())
            and not any(self._layouts[name].column_major for name in given)
        )
        self._allocate = allocate_on(self._device)
        self._new = [  # with their strides, unless those depend on the rows
            (name, None if layout.column_major else layout.strides, layout.dtype)
            for name, layout in self._layouts.items()
            if name not in given
        ]
        inputs = tensors_of(params)
        self._written, self._read = _getter(*given), _getter(*inputs)
        self._may_write = write_test((*given, "tensor", *inputs), len(given))

    def around(self, call: Call, params: FusionParams, shapes: Shapes, run: Runner) -> Function:
        """From (x, params, out) to the result, for the calls with these very sizes."""
        own_rows = _own_rows(params.add_in, call.counts, self._rank)
        if self._fits and not own_rows:
            return partial(self._as_given, shapes, run)
        return partial(self._adapted, self._outputs(shapes), own_rows, run)

    def _outputs(self, shapes: Shapes) -> Outputs:
        layouts = self._layouts.items()
        return Outputs({n: each._replace(shape=shapes[n]) for n, each in layouts}, self._device)

    def _as_given(
        self, shapes: Shapes, run: Runner, x: Tensor, params: FusionParams, out: FusedOutput | None
    ) -> FusedOutput:
        if out is None:
            out = self._output()
        elif self._may_write((*self._written(out), x, *self._read(params))):
            out = self._output(*of_output(out))
        else:
            return self._adapted(self._outputs(shapes), None, run, x, params, out)
        for name, strides, dtype in self._new:
            strides = strides or Layout(shapes[name], dtype, True).strides
            setattr(out, name, self._allocate(shapes[name], strides, dtype))
        run(x, params, out)
        return out

    def _adapted(
        self,
        outputs: Outputs,
        own_rows: slice | None,
        run: Runner,
        x: Tensor | None,
        params: FusionParams,
        out: FusedOutput | None,
    ) -> FusedOutput:
        x = x if x is None else _as_matrix(dense(x))
        params = _as_runners_take(params, own_rows, self._wide)
        given = {} if out is None else vars(out)
        inputs = [*tensors_of(params).values(), *([] if x is None else [x])]
        targets = outputs.targets(given, inputs, {"residual": params.residual})
        flat = {n: t if n == "scale" else _as_matrix(t) for n, t in targets.items()}
        run(x, params, FusedOutput(**flat))
        return self._output(**filled(given, targets))
