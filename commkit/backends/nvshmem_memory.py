"""NVSHMEM's lifetime, and windows from its symmetric heap.

This uses nvshmem4py's thin bindings: its arrays take their length from the allocation.
"""

import contextlib
import ctypes
import sys
from types import ModuleType

import torch

from commkit.core.config import log
from commkit.errors import CommError, UnsupportedError
from commkit.group.group import Group
from commkit.group.resource import Resource
from commkit.memory.window import Window

TEAM_WORLD = 0
_INITIALISED, _LIMITED_MPG = 2, 3  # nvshmemx_init_status_t
_UNIQUE_ID_BYTES = 128
_FAREWELL_SECONDS = 10.0


def running_as() -> tuple[int, int] | None:
    """Our place and the size of an NVSHMEM that nvshmem4py has already reached."""
    bindings = sys.modules.get("nvshmem.bindings")
    if bindings is None:
        return None
    with contextlib.suppress(Exception):  # the library itself may not be loaded yet
        if bindings.init_status() >= _INITIALISED:
            return bindings.my_pe(), bindings.n_pes()
    return None


class Library(Resource):
    """Constructing one is collective. NVSHMEM's state is global, so it has one group at a time."""

    def __init__(self, group: Group) -> None:
        self._group, self._allocations = group, list[int]()
        self.bindings = group.bootstrap.vote("loading NVSHMEM", _load)
        places = group.bootstrap.exchange("looking for a running NVSHMEM", running_as())
        self._ours = not any(places)
        if self._ours:
            self._start()
        elif places != [[rank, group.size] for rank in range(group.size)]:
            raise UnsupportedError(
                "NVSHMEM is already running with other members than this group's"
            )
        group.bootstrap.vote("checking NVSHMEM's mode", self._require_collectives)

    def _start(self) -> None:
        bindings, group = self.bindings, self._group
        unique_id, attributes = bindings.uniqueid(), bindings.InitAttr()

        def create_id() -> str:
            if group.rank == 0:
                bindings.get_uniqueid(unique_id.ptr)
            return ctypes.string_at(unique_id.ptr, _UNIQUE_ID_BYTES).hex()

        def initialise() -> None:
            bindings.set_attr_uniqueid_args(group.rank, group.size, unique_id.ptr, attributes.ptr)
            with torch.cuda.device(group.device):
                torch.cuda.synchronize()  # NVSHMEM takes the current context
                bindings.hostlib_init_attr(bindings.Flags.INIT_WITH_UNIQUEID, attributes.ptr)

        ids = group.bootstrap.exchange(
            "NVSHMEM's id", group.bootstrap.vote("creating an id", create_id)
        )
        ctypes.memmove(unique_id.ptr, bytes.fromhex(ids[0]), _UNIQUE_ID_BYTES)
        group.bootstrap.vote("starting NVSHMEM", initialise)

    def _require_collectives(self) -> None:
        if self.bindings.init_status() == _LIMITED_MPG:
            raise UnsupportedError(
                "ranks share a GPU without MPS shares that add up to 100% or less, and an NVSHMEM "
                "collective would end the process"
            )

    def allocate(self, nbytes: int) -> int:
        """Collective."""

        def malloc() -> int:
            if not (address := self.bindings.malloc(nbytes)):
                raise MemoryError("the symmetric heap is full; raise NVSHMEM_SYMMETRIC_SIZE")
            return int(address)

        self._allocations.append(self._group.bootstrap.vote("allocating from NVSHMEM", malloc))
        return self._allocations[-1]

    def close(self) -> None:
        """Freeing is collective and has no deadline, so it waits until all ranks are here."""
        bootstrap = self._group.bootstrap
        try:
            bootstrap.exchange("leaving NVSHMEM", patience=_FAREWELL_SECONDS)
        except CommError as error:
            log.warning("commkit leaves NVSHMEM running: %s", error)
            return
        for address in reversed(self._allocations):
            self.bindings.free(address)
        if self._ours:
            self.bindings.hostlib_finalize()


def _load() -> ModuleType:
    from cuda.pathfinder import load_nvidia_dynamic_lib
    from nvshmem import bindings

    load_nvidia_dynamic_lib("nvshmem_host")
    return bindings


class HeapWindow(Window):
    """The Library frees it. The heap cannot be unmapped, so `suspend` keeps this memory."""

    def __init__(self, library: Library, group: Group, nbytes: int) -> None:
        own, self.nbytes = library.allocate(nbytes), nbytes

        def reach(rank: int) -> int:
            if not (address := library.bindings.ptr(own, rank)):
                raise UnsupportedError(f"NVSHMEM does not reach rank {group.ranks[rank]} directly")
            return int(address)

        self.addresses = group.bootstrap.vote(
            "reaching the peers' heaps", lambda: [reach(rank) for rank in range(group.size)]
        )
