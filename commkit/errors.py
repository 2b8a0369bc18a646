"""Every error of commkit's own. Bad arguments are a plain ValueError or TypeError."""

from collections.abc import Iterable


class CommError(RuntimeError):
    """A collective, or its set-up, failed."""


class ConfigError(CommError):
    """An environment variable or a tuning file is wrong."""


class UnsupportedError(CommError):
    """The provider that was named cannot serve the call."""


class MismatchError(CommError):
    """Ranks disagree about their configuration or about a call."""


class CommTimeoutError(CommError):
    """A peer did not arrive in time. `missing_ranks` is empty where that cannot be known."""

    def __init__(self, message: str, missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing_ranks = list(missing_ranks)
