"""What a provider is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from commkit.call import Binder, Call, Runner
from commkit.errors import UnsupportedError
from commkit.group.group import Group


class CommBackend(ABC):
    """A provider of collectives. Define `name`, `why_unavailable`, and any of the ops.

    Each op is a method with the signature of its function, less `backend`. One that the provider
    does not define is built on those that it does. When commkit calls an op, the arguments have
    been checked, tensors are contiguous, and `group` is a Group.

    The hooks from `algorithms` on are optional. Their answers must be the same on all ranks.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """What callers pass as `backend`."""

    @abstractmethod
    def why_unavailable(self, group: Group) -> str | None:
        """None if this rank can take part. Must not communicate: commkit collects the answers."""

    algorithms: tuple[str, ...] = ("default",)

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        """None if the provider runs the call itself."""
        runs = _defines(self, call.op) and call.operation.fits(getattr(self, call.op), call)
        return None if runs else f"it does not define {call.op}"

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return not call.adds

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        """For the largest call of a size class. None leaves automatic selection to tuning."""
        return None

    def set_up(self, group: Group) -> None:  # noqa: B027
        """Collective, when a route first picks it. All ranks raise UnsupportedError, or none."""

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        """What runs the call, now and whenever it comes again."""
        return call.operation.through(getattr(self, call.op), call, group)

    if TYPE_CHECKING:

        def __getattr__(self, op: str) -> Callable[..., Any]: ...


def _defines(provider: CommBackend, op: str) -> bool:
    return getattr(type(provider), op) is not getattr(CommBackend, op)


def add_op_method(op: str, using: Callable[[CommBackend], Callable[..., object]]) -> None:
    def method(self: CommBackend, *args: object, **keywords: object) -> object:
        if _defines(self, op):  # its own method came here through super(), and would again
            raise UnsupportedError(f"{self.name} does not define {op}")
        return using(self)(*args, **keywords)

    method.__name__, method.__doc__ = op, f"`commkit.{op}` on this provider."
    setattr(CommBackend, op, method)


class AutoBackend(CommBackend):
    """Each op is the function of that name with `backend=None`."""

    name = "auto"

    def why_unavailable(self, group: Group) -> str | None:
        return None


_GLOBAL = AutoBackend()


def get_global_backend() -> CommBackend:
    """The process's one automatic backend."""
    return _GLOBAL


class BuiltIn(CommBackend):
    """One of commkit's own. It tests itself in `set_up`, where that is needed."""

    natives: ClassVar[Mapping[str, Runner]] = {}  # how it runs each op of its own
    only_when_named: ClassVar[bool] = False
    may_end_the_process: ClassVar[bool] = False  # so it is never a fallback
    must_be_measured: ClassVar[bool] = False  # it has never run on the hardware that it is for
    needs_peer_access: ClassVar[bool] = False

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        return None if call.op in self.natives else f"it has no {call.op} of its own"

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return True

    def binder(self, call: Call, algorithm: str, group: Group) -> Binder | None:
        """Its `bind`, if it takes every call of this one's size class in the same way."""
        return None

    def could_win(self, group: Group) -> bool:
        """Whether calibration should time it where the model prefers another."""
        return True
