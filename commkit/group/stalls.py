"""Warns once of each wait that lasts COMMKIT_WARN_AFTER seconds."""

from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar

from commkit.core.call import Origin
from commkit.core.config import log

# The call for which this thread is setting something up.
setting_up_for: ContextVar[Origin | None] = ContextVar("setting_up_for", default=None)


class Stalls:
    def __init__(self, name: str, warn_after: float) -> None:
        self._name, self._warn_after = name, warn_after
        self._warned: deque[object] = deque(maxlen=8)  # a group has a few things that can wait

    def notice(
        self, wait: object, seconds: float, what: Origin | str, late: Sequence[int] | str
    ) -> None:
        """`wait` tells one from the next. `late` is global ranks, or a library's name."""
        may_idle = isinstance(what, Origin) and what.function == "recv"
        if not 0 < self._warn_after <= seconds or may_idle or wait in self._warned:
            return
        self._warned.append(wait)
        if isinstance(late, str):
            whom = f"inside {late}, which does not say for which ranks"
        else:
            whom = f"for ranks {list(late)}" if late else "though every rank has come"
        log.warning("%s: %s has waited %.0f s %s", self._name, what, seconds, whom)
