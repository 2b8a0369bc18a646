"""The base of commkit's own providers, which bind runners and define no op as a method."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, ClassVar, NamedTuple

from commkit.backends.base import CommBackend
from commkit.core.call import Binder, Call
from commkit.group.group import Group


class Admission(Enum):
    """When automatic selection may pick a provider. Each value says so for `explain`."""

    AUTOMATIC = "runs wherever it is fastest"
    ONCE_MEASURED = "runs only when named, or once it is measured on this host"
    WHEN_NAMED = "runs only when named"


class Policy(NamedTuple):
    admission: Admission
    cause: str = ""  # where it depends on the group

    def __str__(self) -> str:
        return self.admission.value + (f", since {self.cause}" if self.cause else "")


def unless_peer_access_is_off(group: Group, usual: Admission) -> Policy:
    """The policy of a provider that maps its peers' GPU memory."""
    variable = group.topology.p2p_off_by
    return Policy(Admission.WHEN_NAMED, f"{variable} is set") if variable else Policy(usual)


class BuiltIn(CommBackend):
    """It tests itself in `set_up`, where that is needed."""

    natives: ClassVar[Mapping[str, Callable[..., Any]]] = {}  # how it runs each op of its own
    checks_calls: ClassVar[bool] = False  # its ranks compare each call's hash
    quantises_the_wire: ClassVar[bool] = False  # or else an int8 wire passes through it as bytes

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        return None if call.op in self.natives else f"it has no {call.op} of its own"

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return True

    def policy(self, group: Group) -> Policy:
        return Policy(Admission.AUTOMATIC)

    def binder(self, call: Call, algorithm: str, group: Group) -> Binder | None:
        """Its `bind`, if it takes every call of this one's size class in the same way."""
        return None

    def could_win(self, group: Group) -> bool:
        """Whether calibration should time it where the model prefers another."""
        return True
