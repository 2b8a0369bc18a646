"""Windows from CUDA virtual memory: descriptors within a host, fabric handles across hosts.

Every step ends in a vote and leaves its undoing on a stack, so ranks fail together and cleanly.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from commkit.core import cuda
from commkit.core.shapes import round_up
from commkit.errors import UnsupportedError
from commkit.group.bootstrap import on_a_thread
from commkit.group.group import Group
from commkit.memory.descriptors import share_descriptors
from commkit.memory.window import Window

if TYPE_CHECKING:
    from cuda.bindings.driver import CUmemLocation

_FABRIC_HANDLE_BYTES = 64
_MULTICAST_SECONDS = 30.0  # for each step of binding, which takes milliseconds


class VmmWindow(Window):
    """Constructing, resuming and binding multicast are collective; suspending and closing not."""

    def __init__(self, group: Group, nbytes: int) -> None:
        self._group, self._driver = group, cuda.bindings()
        self._fabric = len(group.topology.hosts) > 1
        kinds = self._driver.CUmemAllocationHandleType
        kind = "FABRIC" if self._fabric else "POSIX_FILE_DESCRIPTOR"
        self._handle_type = getattr(kinds, f"CU_MEM_HANDLE_TYPE_{kind}")
        self._reservations, self._mappings = ExitStack(), ExitStack()
        self._handle: object = None
        try:
            with cuda.context(group.device):
                group.bootstrap.vote("reserving addresses", lambda: self._reserve_all(nbytes))
            self.resume()
        except BaseException:
            self.close()
            raise

    @property
    def is_mapped(self) -> bool:
        return self._handle is not None

    def resume(self) -> None:
        if self.is_mapped:
            return
        vote = self._group.bootstrap.vote
        with cuda.context(self._group.device), ExitStack() as undo:
            ours = vote("allocating shared memory", lambda: self._allocate(undo))
            handles = self._share(ours, undo)

            def map_all() -> None:
                for address, handle in zip(self.addresses, handles, strict=True):
                    self._map(address, handle, undo)

            vote("mapping the peers' memory", map_all)
            if self.multicast:
                self._bind(self.multicast, ours, undo)
            self._handle, self._mappings = ours, undo.pop_all()

    def bind_multicast(self) -> None:
        if self.multicast:
            return
        vote = self._group.bootstrap.vote
        with cuda.context(self._group.device), ExitStack() as reserved, ExitStack() as undo:
            address = vote("reserving a multicast address", lambda: self._reserve(reserved))
            self._bind(address, self._handle, undo)
            self.multicast = address
            self._reservations.push(reserved.pop_all())
            self._mappings.push(undo.pop_all())

    def suspend(self) -> None:
        # A peer that still writes here keeps the memory alive through its own mapping.
        self._handle = None
        with cuda.context(self._group.device):
            self._mappings.close()

    def close(self) -> None:
        self.suspend()
        self._reservations.close()

    def _properties(self) -> object:
        properties = self._driver.CUmemAllocationProp()
        properties.type = self._driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self._handle_type
        self._locate(properties.location)
        return properties

    def _locate(self, location: "CUmemLocation") -> None:
        location.type = self._driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._group.device.index

    def _reserve_all(self, nbytes: int) -> None:
        minimum = self._driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._granule = cuda.call("cuMemGetAllocationGranularity", self._properties(), minimum)
        self.nbytes = round_up(nbytes, self._granule)
        self.addresses = [self._reserve(self._reservations) for _ in range(self._group.size)]

    def _reserve(self, undo: ExitStack) -> int:
        address = int(cuda.call("cuMemAddressReserve", self.nbytes, self._granule, 0, 0))
        undo.callback(cuda.call, "cuMemAddressFree", address, self.nbytes)
        return address

    def _allocate(self, undo: ExitStack) -> object:
        return _released_by(undo, cuda.call("cuMemCreate", self.nbytes, self._properties(), 0))

    def _map(self, address: int, handle: object, undo: ExitStack) -> None:
        cuda.call("cuMemMap", address, self.nbytes, 0, handle, 0)
        undo.callback(cuda.call, "cuMemUnmap", address, self.nbytes)
        access = self._driver.CUmemAccessDesc()
        access.flags = self._driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._locate(access.location)
        cuda.call("cuMemSetAccess", address, self.nbytes, [access], 1)

    def _share(self, ours: object, undo: ExitStack) -> list[object]:
        """Each rank's handle, or None where it offers none."""
        bootstrap = self._group.bootstrap
        with ExitStack() as descriptors:

            def export() -> Any:
                if ours is None:
                    return None
                shared = cuda.call("cuMemExportToShareableHandle", ours, self._handle_type, 0)
                if self._fabric:
                    return ctypes.string_at(shared.getPtr(), _FABRIC_HANDLE_BYTES).hex()
                descriptors.callback(os.close, int(shared))
                return int(shared)

            exported = bootstrap.vote("exporting a handle", export)
            if self._fabric:
                offers = [o and bytes.fromhex(o) for o in bootstrap.exchange("handles", exported)]
            else:
                received = share_descriptors(self._group, exported, descriptors)
                offers = [None if descriptor < 0 else descriptor for descriptor in received]

            def handle_of(rank: int, offer: object) -> object:
                if rank == self._group.rank or offer is None:
                    return ours if rank == self._group.rank else None
                handle = cuda.call("cuMemImportFromShareableHandle", offer, self._handle_type)
                return _released_by(undo, handle)

            return bootstrap.vote(
                "importing the peers' handles", lambda: [handle_of(*o) for o in enumerate(offers)]
            )

    def _with_a_deadline(self, topic: str, step: Callable[[], object]) -> object:
        """A broken fabric can keep the driver from returning."""

        def in_context() -> object:
            with cuda.context(self._group.device):
                return step()

        outcome = on_a_thread(topic, in_context)
        if not wait([outcome], _MULTICAST_SECONDS).done:
            raise UnsupportedError(
                f"the driver gave no answer within {_MULTICAST_SECONDS:g} s. The fabric may be "
                "broken; NCCL_NVLS_ENABLE=0 keeps commkit off it"
            )
        return outcome.result()

    def _bind(self, address: int, memory: object, undo: ExitStack) -> None:
        group = self._group

        def vote(topic: str, step: Callable[[], object]) -> object:
            return group.bootstrap.vote(topic, partial(self._with_a_deadline, topic, step))

        def create() -> object:
            properties = self._driver.CUmulticastObjectProp()
            properties.numDevices, properties.size = group.size, self.nbytes
            properties.handleTypes = int(self._handle_type)
            minimum = self._driver.CUmulticastGranularity_flags.CU_MULTICAST_GRANULARITY_MINIMUM
            granule = cuda.call("cuMulticastGetGranularity", properties, minimum)
            if self.nbytes % granule:
                raise ValueError(f"COMMKIT_WORKSPACE_MB must be a multiple of {granule >> 20}")
            if group.rank == 0:
                return _released_by(undo, cuda.call("cuMulticastCreate", properties))
            return None

        def bind() -> None:
            cuda.call("cuMulticastBindMem", shared, 0, memory, 0, self.nbytes, 0)
            undo.callback(cuda.call, "cuMulticastUnbind", shared, device, 0, self.nbytes)

        device = group.device.index
        shared = self._share(vote("creating a multicast object", create), undo)[0]
        # Binding and mapping block until every device has been added, hence the vote between.
        vote(
            "joining the multicast object",
            lambda: cuda.call("cuMulticastAddDevice", shared, device),
        )
        vote("binding memory to the multicast object", bind)
        vote("mapping the multicast object", lambda: self._map(address, shared, undo))


def _released_by(undo: ExitStack, handle: object) -> object:
    undo.callback(cuda.call, "cuMemRelease", handle)
    return handle
