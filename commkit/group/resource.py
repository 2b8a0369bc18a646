"""What a group can own."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

from commkit.core.config import Config
from commkit.errors import CommError
from commkit.group.bootstrap import Bootstrap
from commkit.group.stalls import Stalls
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
    stalls: Stalls
    failure: CommError | None
    is_described: bool
    is_pair: bool

    def resource(self, key: object, make: "Callable[[], R]") -> "R": ...

    def fail(self, error: CommError, spoils_results: bool = False) -> CommError: ...

    def cancel(self, error: CommError) -> None: ...

    def heard_failure(self) -> CommError | None: ...

    def wait_for_device(self) -> None: ...


class Resource:
    """Something that a group owns until shutdown. Closing never waits for an absent peer."""

    def device_bytes(self) -> int:
        return 0

    def waits(self) -> list[tuple[int, float]]:
        """Global ranks, each with seconds for which this rank has waited for it."""
        return []

    def replayed(self) -> int:
        """The launches that ran from CUDA graphs."""
        return 0

    def check_peers(self) -> None:
        """Fails the group if a peer has found a fault that this rank has not met."""

    def suspend(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def cancel(self, error: CommError) -> None:
        """Ends any wait for a peer. Another thread than the waiting one calls it."""

    def set_timeout(self, seconds: float) -> None:
        """The group's deadline has changed."""

    def close(self) -> None:
        pass

    def abandon(self) -> None:
        """The process is ending: threads must stop, and the driver frees the rest."""


R = TypeVar("R", bound=Resource)
