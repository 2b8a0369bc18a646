"""What a group can own."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

from commkit.core.config import Config
from commkit.errors import CommError
from commkit.group.bootstrap import Bootstrap
from commkit.group.topology import Topology
from commkit.group.watchdog import Watchdog


class Owner(Protocol):
    """A group, as the resources that lie below it see it."""

    name: str
    rank: int
    size: int
    device: torch.device
    config: Config
    topology: Topology
    bootstrap: Bootstrap
    watchdog: Watchdog
    failure: CommError | None
    is_described: bool

    def resource(self, key: object, make: "Callable[[], R]") -> "R": ...

    def fail(self, error: CommError) -> CommError: ...


class Resource:
    """Something that a group owns until shutdown. Closing never waits for an absent peer."""

    def device_bytes(self) -> int:
        return 0

    def suspend(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def close(self) -> None:
        pass

    def abandon(self) -> None:
        """The process is ending: threads must stop, and the driver frees the rest."""


R = TypeVar("R", bound=Resource)
