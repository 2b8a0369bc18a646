"""The one policy for `out=`, overlap and strides.

A runner gets dense operands, and no output that overlaps an input unless the op allows it. Any
other tensor costs a copy on this rank, and never changes the route.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from commkit.core import spare_memory
from commkit.core.call import Runner
from commkit.core.checks import check_tensor
from commkit.core.op import Inputs, Op, Output, Outputs
from commkit.core.shapes import Shape
from commkit.core.tensors import (
    Allocator,
    allocate_on,
    dense,
    has_dense_rows,
    is_dense,
    overlap,
    require_writable,
    span,
)

# A given out and another operand, by their places among the inputs and then the outs. They can
# overlap if the other starts between the two bounds, in bytes from the out, and not in the set.
_Neighbours = tuple[int, int, int, int, set[int]]


def check_outs(
    op: Op, results: Sequence[Output | Tensor | None], outs: Inputs, device: torch.device
) -> None:
    """Checks each given tensor against the result that it is to take."""
    for slot, out in enumerate(outs):
        if out is None:
            continue
        name, like = op.output_name(slot), results[slot]
        if like is None:
            made = [op.output_name(n) for n, each in enumerate(results) if each is not None]
            names = ", ".join(each.removeprefix("out.") for each in made)
            raise ValueError(f"{name} is given, but this call makes only {names}")
        check_tensor(name, out, shape=tuple(like.shape), dtypes=(like.dtype,), device=device)


def _fits(op: Op, x: Tensor, output: Output | None = None) -> bool:
    """Whether a runner can take the tensor as it is."""
    if x.requires_grad:
        return False
    if output is not None and output.column_major:
        return x.stride() == output.strides and not x.is_neg()
    return is_dense(x) or (op.takes_row_strides and has_dense_rows(x))


def _allocator(output: Output, device: torch.device) -> Allocator:
    if output.mostly_unwritten and device.type == "cpu":
        nbytes = math.prod(output.shape) * output.dtype.itemsize
        if nbytes >= spare_memory.LEAST_BYTES:
            return spare_memory.allocate
    return allocate_on(device)


class Staging:
    """How the calls with these very shapes and strides reach a runner. It holds no tensor."""

    def __init__(
        self,
        op: Op,
        outputs: Outputs,
        inputs: Inputs,
        outs: Inputs,
        device: torch.device,
        direct: Inputs = (),
    ) -> None:
        """`direct` are the operands that peers reach, for which no copy can stand."""
        self._op, self._outputs = op, outputs
        self._copied: list[int] = []  # inputs
        self._staged: list[int] = []  # outs for which a new tensor stands
        self._new: list[tuple[int, Allocator, Shape, Shape, torch.dtype]] = []
        self._given: list[int] = []  # outs
        read: list[int] = []
        for slot, x in enumerate(inputs):
            if x is not None:
                (read if _fits(op, x) else self._copied).append(slot)
        for slot, output in enumerate(outputs):
            out = outs[slot]
            if out is not None:
                require_writable(op.output_name(slot), out)
                self._given.append(slot)
                if _fits(op, out, output):
                    continue
                self._staged.append(slot)
            if output is not None:
                allocate = _allocator(output, device)
                self._new.append((slot, allocate, output.shape, output.strides, output.dtype))
        if self._given:
            self._read_by_peers = [slot for slot in read if any(inputs[slot] is y for y in direct)]
            self._neighbours = self._find_neighbours(inputs + outs, read, len(inputs))

    def _find_neighbours(
        self, operands: Inputs, read: list[int], first_out: int
    ) -> list[_Neighbours]:
        written = [first_out + slot for slot in self._given]
        spans = {index: span(operands[index]) for index in read + written}
        neighbours = []
        for count, index in enumerate(written):
            slot = index - first_out
            output = self._outputs[slot]
            in_place = output.in_place if output else None
            for other in written[:count] + ([] if slot in self._staged else read):
                safe = {in_place.offset} if in_place and in_place.input == other else set()
                neighbours.append((index, other, -spans[other], spans[index], safe))
        return neighbours

    def run(self, runner: Runner, inputs: Inputs, outs: Inputs) -> list[Any]:
        results, staged = list(outs), self._staged
        if self._copied:
            inputs = tuple([dense(x) if n in self._copied else x for n, x in enumerate(inputs)])
        if self._given:
            inputs, staged = self._separate(inputs, outs, results)
        for slot, allocate, shape, strides, dtype in self._new:
            results[slot] = allocate(shape, strides, dtype)
        runner(*inputs, *results)
        for slot in staged:
            outs[slot].detach().copy_(results[slot])
            results[slot] = outs[slot]
        return results

    def _separate(
        self, inputs: Inputs, outs: Inputs, results: list[Any]
    ) -> tuple[Inputs, list[int]]:
        """The inputs, with copies for those that an out overlaps, and the outs to stage."""
        for slot in self._given:
            if outs[slot].is_inference() and not torch.is_inference_mode_enabled():
                name = self._op.output_name(slot)
                raise ValueError(
                    f"{name} was made in inference mode, and cannot be written outside it"
                )
        operands, staged = inputs + outs, self._staged
        for index, other, lowest, highest, safe in self._neighbours:
            out, x = operands[index], operands[other]
            distance = 0 if x is out else x.data_ptr() - out.data_ptr()
            if not lowest < distance < highest or distance in safe:
                continue
            slot = index - len(inputs)
            if not overlap(out, x):  # they interleave, as slices of one matrix do
                safe.add(distance)
            elif other >= len(inputs):
                names = self._op.output_name(slot), self._op.output_name(other - len(inputs))
                raise ValueError(f"{names[0]} and {names[1]} overlap")
            elif other in self._read_by_peers:
                results[slot], staged = torch.empty_like(out), [*staged, slot]
            else:
                inputs = (*inputs[:other], x.clone(), *inputs[other + 1 :])
        return inputs, staged
