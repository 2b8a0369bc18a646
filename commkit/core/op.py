"""What an op is. All ops are called in one way: flat inputs, flat outputs, and options.

`inputs` and `outs` are tuples of tensors or None. `options` is a NamedTuple that holds no tensor.
"""

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from commkit.core.call import Call, Place, Runner
from commkit.core.shapes import Shape, round_up, strides_of

Options = TypeVar("Options", bound=tuple)
Inputs = tuple[Any, ...]  # tensors or None, once `describe` has passed them
OPS: dict[str, "Op"] = {}  # by their names in the catalog


_is_given = partial(operator.is_not, None)


class InPlace(NamedTuple):
    """Says that runners allow an input to lie inside an output."""

    input: int  # its place among the inputs
    offset: int = 0  # in bytes, from the output's start


class Output(NamedTuple):
    """A tensor that a call makes."""

    shape: Shape
    dtype: torch.dtype
    column_major: bool = False  # of a matrix, with each column padded to four elements
    in_place: InPlace | None = None
    mostly_unwritten: bool = False  # it has room for more rows than usually come

    @property
    def strides(self) -> Shape:
        return (1, round_up(self.shape[0], 4)) if self.column_major else strides_of(self.shape)


Outputs = tuple[Output | None, ...]  # None for one that this call does not make
Described = tuple[Call, Outputs]


class Traffic(NamedTuple):
    """What the algorithm moves that sends the fewest bytes."""

    trips: int
    sent: float  # the bytes that the busiest rank must move
    fans_out: bool = False  # it sends the same bytes to every peer


class Site(Protocol):
    """What a composition may use of the group that it runs on."""

    @property
    def rank(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def local_kernel(self, call: Call, protocol: str = "none") -> Runner | None:
        """The call's kernel without an exchange, or None where torch must do the work."""

    def bind(self, part: Call) -> Runner:
        """For a part whose sizes the ranks learn only when the call runs. Not in a CUDA graph."""

    def tell_all(self, topic: str, numbers: Shape) -> list[list[int]]:
        """Every rank's numbers, exchanged on the host."""


class Composition(NamedTuple):
    """A way to run a call as simpler ones."""

    parts: list[Call]
    build: Callable[..., Runner]  # from a Site, and a runner for each part
    passes: int = 0  # local kernels over the whole message


class Op(ABC, Generic[Options]):
    options_type: ClassVar[Any]  # the NamedTuple
    size_options: ClassVar[tuple[str, ...]] = ()  # integers that a compiled graph leaves open
    output_names: ClassVar[tuple[str, ...]] = ("out",)  # as errors call them
    takes_row_strides: ClassVar[bool] = False  # a matrix may have gaps between its rows

    def __init__(self, name: str, function: str = "") -> None:
        """`function` is the one that callers use, if it has another name than the op."""
        self.name = name
        self.function = function or name
        self._aliases = {self.function: self}
        OPS[name] = self

    def called(self, function: str) -> "Op[Options]":
        """The same op, for a caller who knows it by another name."""
        if function not in self._aliases:
            alias = copy.copy(self)
            alias.function = function
            self._aliases[function] = alias
        return self._aliases[function]

    @abstractmethod
    def describe(self, place: Place, inputs: Inputs, options: Options) -> Described:
        """Makes every check of the inputs and options. It sends nothing."""

    @abstractmethod
    def traffic(self, call: Call) -> Traffic: ...

    @abstractmethod
    def compositions(self, call: Call) -> list[Composition]:
        """The ways for a provider that cannot run the call itself, best first."""

    def first_tensor(self, inputs: Inputs, outs: Inputs) -> Tensor:
        """The public function's first, whose bytes `stats` counts."""
        return next(filter(_is_given, inputs))

    def output_count(self, inputs: Inputs) -> int:
        return len(self.output_names)

    def output_name(self, slot: int) -> str:
        return self.output_names[slot]

    def direct_operands(self, inputs: Inputs, outs: Inputs, options: Options) -> Inputs:
        """The tensors that peers reach in place, if all come from `commkit.empty`."""
        return ()

    def pair(self, place: Place, options: Options) -> tuple[int, int] | None:
        """The sender and the receiver, for an op that runs between two ranks alone."""
        return None


def traffic_of(call: Call) -> Traffic:
    return OPS[call.op].traffic(call)


class DryRun:
    """Stands for a group. A call on it takes every check, is noted in `call`, and sends nothing.

    Its results have no values, unless there is a `runner` to take its operands.
    """

    call: Call

    def __init__(self, place: Place, runner: Runner | None = None) -> None:
        self.place = place
        self.runner = runner
