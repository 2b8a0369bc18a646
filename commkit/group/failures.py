"""Ends the process rather than let it go on with results that a failed kernel has spoilt."""

import contextlib
import logging
import os
import threading

from commkit.core.config import log
from commkit.errors import CommError

ABORT_STATUS = 70
_HEARING_SECONDS = 5.0
_unheard: list[CommError] = []


def end_process() -> None:
    logging.shutdown()
    os._exit(ABORT_STATUS)


def must_be_heard(error: CommError) -> None:
    """The process ends unless the program is soon given this error."""
    _unheard.append(error)
    timer = threading.Timer(_HEARING_SECONDS, _end_if_unheard, [error])
    timer.daemon = True
    timer.start()


def is_unheard(error: CommError | None) -> bool:
    return error in _unheard


def heard(error: CommError) -> CommError:
    """Notes that the error is on its way to the program, and returns it to be raised."""
    with contextlib.suppress(ValueError):
        _unheard.remove(error)
    return error.with_traceback(None)


def end_if_any_is_unheard() -> None:
    for error in list(_unheard):
        _end_if_unheard(error)


def _end_if_unheard(error: CommError) -> None:
    if is_unheard(error):
        log.critical(
            "commkit ends the process, whose results are spoilt and which has made no call that "
            "could raise; COMMKIT_ON_TIMEOUT=raise would leave it running. %s",
            error,
        )
        end_process()


os.register_at_fork(after_in_child=_unheard.clear)
