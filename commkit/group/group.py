"""A group that has met: its members, what they agreed on, and what it owns."""

import contextlib
import dataclasses
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from commkit.core import torch_private
from commkit.core.config import DEFAULT_TIMEOUT, log, read_config
from commkit.errors import CommError, ConfigError, MismatchError
from commkit.group.bootstrap import Bootstrap, Interrupted, Json, Restarted, by_rank
from commkit.group.communicators import GlooCommunicator, NcclCommunicator, why_no_nccl
from commkit.group.failures import end_process, heard, must_be_heard
from commkit.group.queue import CallQueue
from commkit.group.resource import R, Resource
from commkit.group.stalls import Stalls
from commkit.group.topology import Member, Topology, describe_member
from commkit.group.watchdog import Watchdog
from commkit.version import __version__

_PAIR_WORKSPACE_MB = 48  # channels for 150 blocks
_TELLING_SECONDS = 30.0  # for a rank that cannot read its own COMMKIT_TIMEOUT


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_during_capture(device: torch.device, what: str) -> None:
    if is_capturing(device):
        raise CommError(
            f"commkit cannot {what} inside a CUDA graph capture. Call commkit.prepare(), or make "
            "the same call once eagerly, before capturing."
        )


@dataclass(slots=True)
class Tally:
    """The calls of one function, and the bytes of their first tensors."""

    calls: int = 0
    bytes: int = 0


class Group(Resource):
    """What a provider is given, to use `rank`, `size`, `ranks`, `device` and `process_group`."""

    is_described = False  # its hardware is not here, and its software is taken to be complete
    has_lost_a_provider = False  # to a set-up or a test that failed

    def __init__(
        self,
        store: dist.Store,
        name: str,
        rank: int,
        ranks: tuple[int, ...],
        device: torch.device,
        queue: CallQueue | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        refuse_during_capture(device, "set a group up")
        self.name, self.rank, self.ranks, self.device = name, rank, ranks, device
        self.size = len(ranks)
        self.queue = queue or CallQueue()
        self.failure: CommError | None = None
        self.suspended = False
        self.is_pair = False
        self.in_use = False  # the caller may hold graphs or tensors that point into it
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.watchdog = Watchdog(f"commkit watchdog of {name}")
        self._owner = os.getpid()
        self._failing = threading.Lock()
        self._resources: dict[object, Any] = {}  # each a Resource, of the kind that its key means

        try:
            self.config = read_config(timeout)
        except ConfigError as error:
            # The others must hear of it, or they would wait for us.
            log.error("%s", error)
            telling = Bootstrap(store, name, rank, ranks, _TELLING_SECONDS, lambda error: error)
            with contextlib.suppress(CommError):
                telling.exchange("set-up", {"error": str(error)})
            raise
        self.stalls = Stalls(name, self.config.warn_after)
        self.bootstrap = Bootstrap(
            store, name, rank, ranks, self.config.timeout, self.fail, self.stalls
        )
        settings = {"commkit version": __version__, "device type": device.type}
        member = dataclasses.asdict(describe_member(self.config.host_id, device))
        self.queue.groups.append(self)
        try:
            posts = self.agree("set-up", settings | self.config.shared(), member)
        except BaseException:
            self.queue.groups.remove(self)
            raise
        self.topology = Topology(tuple(map(Member.from_json, posts)))
        log.info("%s: %s", name, self.topology)

    @property
    def process_group(self) -> dist.ProcessGroup:
        """Of these ranks and apart from the caller's: NCCL where that works, and otherwise gloo.

        Its first use is collective.
        """
        return (GlooCommunicator if why_no_nccl(self) else NcclCommunicator).of(self).peers

    def become_a_pair(self) -> None:
        """A rank may be in many pairs, and what the user prefers may not exist on two ranks."""
        config, self.is_pair = self.config, True
        preferences = {
            name: (*listed, "auto") for name, listed in config.preferences.items() if listed
        }
        workspace_mb = min(config.workspace_mb, _PAIR_WORKSPACE_MB)
        self.config = dataclasses.replace(
            config,
            preferences=preferences,
            tuning_file=None,
            calibrate="off",
            workspace_mb=workspace_mb,
        )

    def agree(
        self,
        topic: str,
        settings: Mapping[str, object],
        own: object = None,
        error: str | None = None,
    ) -> list[Json]:
        """Every rank's `own`, once none has an error and all have the same settings."""
        posts = self.bootstrap.exchange(topic, {"settings": settings, "own": own, "error": error})
        if any(errors := [post["error"] for post in posts]):
            raise ConfigError(by_rank(errors, self.ranks))
        differences = []
        for name in sorted({name for post in posts for name in post["settings"]}):
            values = [post["settings"].get(name) for post in posts]
            if any(value != values[0] for value in values):
                shown = ["unset" if value in (None, "") else value for value in values]
                differences.append(f"{name} ({by_rank(shown, self.ranks)})")
        if differences:
            raise MismatchError(f"the ranks of {self.name} differ in {', '.join(differences)}")
        return [post["own"] for post in posts]

    def resource(self, key: object, make: Callable[[], R]) -> R:
        """The group's one resource of that key, made at first use."""
        if key not in self._resources:
            refuse_during_capture(self.device, "allocate")
            with torch_private.without_callers_modes(), self.bootstrap.whole("a set-up"):
                self._resources[key] = make()
        return self._resources[key]

    def keep(self, key: object, resource: R) -> R:
        """For a resource that allocates nothing, and so may appear during a capture."""
        return self._resources.setdefault(key, resource)

    def find(self, kind: type[R]) -> R | None:
        return self._resources.get(kind)

    def discard(self, key: object) -> None:
        if key in self._resources:
            self._resources.pop(key).close()

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If this fails, what it has made is freed."""
        before = set(self._resources)
        try:
            yield
        except BaseException:
            for key in reversed([key for key in self._resources if key not in before]):
                self.discard(key)
            raise

    def subgroup(self, members: list[int]) -> "Group":
        """A group of some of our ranks, this one among them. It fails and closes with ours."""

        def make() -> Group:
            ranks = tuple(self.ranks[member] for member in members)
            name, rank = f"ranks {ranks} of {self.name}", members.index(self.rank)
            child = Group(
                self.bootstrap.store, name, rank, ranks, self.device, timeout=self.config.timeout
            )
            # What the user prefers for this group may not exist on a part of it.
            child.config = dataclasses.replace(
                self.config, preferences={}, tuning_file=None, calibrate="off"
            )

            def inherit_failure() -> None:
                child.watchdog.look()
                self.failure = self.failure or child.failure

            self.watchdog.watch(inherit_failure)
            return child

        return self.resource(("subgroup", *members), make)

    def fail(self, error: CommError, spoils_results: bool = False) -> CommError:
        """Ends the group's service. The first failure is the one that every later call raises.

        One that `spoils_results` has happened on the GPU, after its call has returned.
        """
        with self._failing:
            if self.failure is None:
                if isinstance(error, (Restarted, Interrupted)):
                    log.info("%s", error)
                else:
                    self.report(error)
                if spoils_results and not self.config.on_failure:
                    must_be_heard(error)
                self.failure = error
            return self.failure

    def report(self, error: CommError) -> CommError:
        """Logs a failure, and ends the process if COMMKIT_ON_TIMEOUT says so."""
        log.error("%s", error)
        if self.config.on_failure == "abort":
            end_process()
        return error

    def cancel(self, error: CommError) -> None:
        """Ends the group's service at the program's own wish, and with it every wait for a peer."""
        with self._failing:
            self.failure = self.failure or error
        self.bootstrap.cancel(error)
        for resource in list(self._resources.values()):
            resource.cancel(error)

    def heard_failure(self) -> CommError | None:
        """The failure, if any, for a caller that passes it on to the program."""
        self.watchdog.look()
        return self.failure and heard(self.failure)

    def set_timeout(self, seconds: float) -> None:
        self.config = dataclasses.replace(self.config, timeout=seconds)
        self.bootstrap.timeout = self.config.timeout
        for resource in self._resources.values():
            resource.set_timeout(self.config.timeout)

    def require_healthy(self) -> None:
        if self.failure is not None:
            raise heard(self.failure)
        if self.suspended:
            raise CommError("commkit is suspended: call commkit.resume() first")

    def wait_for_device(self) -> None:
        if os.getpid() != self._owner:
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.watchdog.look()

    def device_bytes(self) -> int:
        return sum(resource.device_bytes() for resource in self._resources.values())

    def waits(self) -> list[tuple[int, float]]:
        return [wait for resource in list(self._resources.values()) for wait in resource.waits()]

    def replayed(self) -> int:
        return sum(resource.replayed() for resource in list(self._resources.values()))

    def check_peers(self) -> None:
        if self.failure is None:
            for resource in list(self._resources.values()):
                resource.check_peers()
            self.watchdog.look()

    def suspend(self) -> None:
        if not self.suspended:
            self.wait_for_device()
            self.suspended = True
            for resource in reversed(self._resources.values()):
                resource.suspend()

    def resume(self) -> None:
        if self.suspended:
            with contextlib.ExitStack() as undo, torch_private.without_callers_modes():
                for resource in self._resources.values():
                    resource.resume()
                    undo.callback(resource.suspend)
                undo.pop_all()
            self.suspended = False

    def after_fork(self) -> None:
        """In the child, which has none of our threads, mappings or connections to itself."""
        self.failure = CommError(f"{self.name} was set up before a fork, and belongs to the parent")

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked child has none of its threads or mappings
            return
        with contextlib.ExitStack() as closing:  # whatever fails, the rest is closed
            for key in list(self._resources):
                closing.callback(self.discard, key)
            closing.callback(self._stop)
            self.wait_for_device()

    def _stop(self) -> None:
        self.watchdog.stop()
        if self in self.queue.groups:
            self.queue.groups.remove(self)
        self.failure = self.failure or CommError(f"{self.name} was shut down")

    def abandon(self) -> None:
        if os.getpid() != self._owner:  # a forked child would wait for threads that it lacks
            return
        self.watchdog.look()
        self.watchdog.stop()
        for resource in self._resources.values():
            resource.abandon()
