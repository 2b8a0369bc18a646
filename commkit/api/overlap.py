"""Ops that run beside their caller."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from commkit.backends.base import CommBackend
from commkit.core.catalog import CATALOG, FUNCTIONS
from commkit.core.experts import Dispatched
from commkit.core.op import DryRun
from commkit.core.streams import current_stream
from commkit.core.tensors import CPU, tensors_in
from commkit.fusions.params import FusionParams
from commkit.group.membership import Membership, identify, queue_of
from commkit.group.queue import Queued
from commkit.selection.registry import parse_backend

P = ParamSpec("P")
T = TypeVar("T")


class Pending(Generic[T]):
    """An op that `start` has begun. Dropping it is safe: the op runs on."""

    def __init__(self, result: list[T], queued: Queued | None) -> None:
        self._result, self._queued = result, queued

    def wait(self) -> T:
        """Returns the op's result, or raises what it raised. It may be called again.

        For CUDA tensors the current stream waits, and the host does not.
        """
        queued = self._queued
        if queued is not None:
            queued.wait()
            if error := queued.failure():
                raise error.with_traceback(None)
            if queued.ended is not None:
                stream = current_stream(queued.device)
                stream.wait_event(queued.ended)
                for x in tensors_in(self._result):  # they were allocated for the side stream
                    x.record_stream(stream)
        return self._result[0]

    def done(self) -> bool:
        """Whether the op has ended or failed. It never blocks."""
        return self._queued is None or self._queued.has_ended()


def start(op: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Pending[T]:
    """Begins one of commkit's ops, such as `start(all_reduce, x, group)`, and waits for no peer.

    It checks the arguments at once. A CUDA op runs on the group's side stream, after what is on
    the current one, and a CPU op on the group's thread. It keeps its place among the group's other
    calls. Leave its inputs and `out=` alone until `wait`. A first call that must set something up
    may block the host for that. Compiled code gets the result, and does not overlap.
    """
    if torch.compiler.is_compiling():
        return Pending([op(*args, **kwargs)], None)
    function = _function_of(op)
    names = _parameters(function, op is function)
    given: dict[str, Any] = dict(zip(names, args, strict=False), **kwargs)
    dispatched = given.get("dispatched")
    member = identify(
        dispatched._group if isinstance(dispatched, Dispatched) else given.get("group")
    )
    tensors = tensors_in(given.values())
    device = next((x.device for x in tensors if x.is_cuda), CPU)
    on_pairs = CATALOG[function.__name__].on_pairs
    queue = queue_of(member)
    call = partial(op, *args, **kwargs)
    if on_pairs or device is CPU or queue.has_pending:  # it will run on another thread
        _check(op, function, args, kwargs, member)
        call = partial(op, *map(_snapshot, args), **{n: _snapshot(x) for n, x in kwargs.items()})
    if on_pairs:
        own = member.place.rank
        pair = (own, given["dst"]) if "dst" in given else (given["src"], own)
        queue = queue_of(member.of_pair(*pair))
    result: list[T] = []
    queued = queue.submit(lambda: result.append(call()), device, tensors, may_block=on_pairs)
    return Pending(result, queued)


def _function_of(op: Callable[..., Any]) -> Callable[..., Any]:
    function = FUNCTIONS.get(getattr(op, "__name__", ""))
    is_method = isinstance(getattr(op, "__self__", None), CommBackend)
    if function is None or not (op is function or is_method):
        raise TypeError(f"op must be one of commkit's ops, such as commkit.all_reduce, not {op!r}")
    return function


@cache
def _parameters(function: Callable[..., Any], with_backend: bool) -> list[str]:
    names = inspect.signature(function).parameters
    return [name for name in names if with_backend or name != "backend"]


def _check(
    op: Callable[..., Any],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    member: Membership,
) -> None:
    """Makes the call on a stand-in for the group, which takes every check and sends nothing."""
    given = inspect.signature(op).bind(*args, **kwargs).arguments
    parse_backend(given.get("backend"))
    if isinstance(given.get("out"), Dispatched):  # which the call would change
        given["out"] = copy.copy(given["out"])
    if isinstance(given.get("dispatched"), Dispatched):
        given["dispatched"] = replace(given["dispatched"], _group=DryRun(member.place))
    elif "group" in _parameters(function, True):
        given["group"] = DryRun(member.place)
    function(**given)


def _snapshot(value: Any) -> Any:
    """The caller may reuse a list or a FusionParams at once."""
    return copy.copy(value) if isinstance(value, (list, FusionParams)) else value
