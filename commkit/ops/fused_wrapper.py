"""From a fused op's arguments to its runner's operands, and on to its result."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from commkit.call import Layout, Runner
from commkit.dense import dense, is_dense
from commkit.fusions.epilogues import WEIGHTS
from commkit.fusions.params import FusedOutput, FusionParams
from commkit.ops.base import Described, Function
from commkit.ops.fused_kinds import of_output
from commkit.outputs import Allocators, Outputs, filled, write_test
from commkit.records import map_tensors, tensors_of

Layouts = Mapping[str, Layout]
Args = tuple[Tensor | None, int, FusionParams, bool | None, FusedOutput | None]  # of a fused op


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.view(-1, x.shape[-1])


def _as_runners_take(params: FusionParams, own_rows: slice | None, wide: bool) -> FusionParams:
    """`params` itself if nothing has to change. `own_rows` is this rank's part of `add_in`."""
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
    """For calls like one, perhaps but for their number of rows. It holds no tensor."""

    def __init__(self, output: type[FusedOutput], like: Described, rank: int, args: Args) -> None:
        (call, self._device, layouts), (x, _, params, _, out) = like, args
        self._output, self._wide, self._own_rows = output, call.wide_weights, None
        counts, add_in = call.counts, params.add_in
        if counts and add_in is not None and add_in.dim() == 2 and len(add_in) != counts[rank]:
            self._own_rows = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        given = {} if out is None else tensors_of(out)
        self._fits = (
            (out is None if x is None else x.dim() == 2 and dense(x) is x)
            and _as_runners_take(params, self._own_rows, self._wide) is params
            and all(is_dense(y) and not y.requires_grad for y in given.values())
            and not any(layouts[name].column_major for name in given)
        )
        self._has_out, self._allocated = out is not None, [n for n in layouts if n not in given]
        inputs = tensors_of(params)
        self._written, self._read = _getter(*given), _getter(*inputs)
        self._may_write = write_test((*given, "tensor", *inputs), len(given))

    def around(self, layouts: Layouts, new: Allocators, run: Runner) -> Function:
        """From (x, params, out) to the result, for the calls of one size."""
        if not self._fits:
            return partial(self._adapted, Outputs(layouts, self._device), run)

        def returning(x: Tensor | None, params: FusionParams, _: None) -> FusedOutput:
            run(x, params, out := self._output(**{name: make() for name, make in new.items()}))
            return out

        if not self._has_out:
            return returning

        def into(x: Tensor, params: FusionParams, out: FusedOutput) -> FusedOutput:
            if not self._may_write((*self._written(out), x, *self._read(params))):
                return self._adapted(Outputs(layouts, self._device), run, x, params, out)
            out = self._output(*of_output(out))
            for name in self._allocated:
                setattr(out, name, new[name]())
            run(x, params, out)
            return out

        return into

    def _adapted(
        self,
        outputs: Outputs,
        run: Runner,
        x: Tensor | None,
        params: FusionParams,
        out: FusedOutput | None,
    ) -> FusedOutput:
        x = x if x is None else _as_matrix(dense(x))
        params = _as_runners_take(params, self._own_rows, self._wide)
        given = {} if out is None else vars(out)
        inputs = [*tensors_of(params).values(), *([] if x is None else [x])]
        targets = outputs.targets(given, inputs, {"residual": params.residual})
        flat = {n: t if n == "scale" else _as_matrix(t) for n, t in targets.items()}
        run(x, params, FusedOutput(**flat))
        return self._output(**filled(given, targets))
