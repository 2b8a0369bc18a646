"""Set-up and teardown of windows against a driver that enforces what CUDA documents.

Ranks are threads. Structures and enumerations are the real bindings'; only the calls are fake.
"""

import contextlib
import ctypes
import itertools
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from commkit import UnsupportedError
from commkit.core import cuda
from commkit.errors import CommError
from commkit.group.bootstrap import Bootstrap
from commkit.group.topology import Member, Topology
from commkit.memory.vmm import VmmWindow

RANKS, GRANULE = 3, 2 << 20


class StrictDriver:
    def __init__(self, fabric, failing_call=None, failing_rank=0):
        self.fabric, self.failing = fabric, (failing_rank, failing_call)
        self.here, self.lock, self.ids = threading.local(), threading.Lock(), itertools.count(1)
        self.calls, self.violations, self.failed = [0] * RANKS, [], None
        self.objects, self.handles, self.reserved, self.mapped, self.bound = {}, {}, {}, {}, set()
        self.accessible = set()

    def call(self, name, *args):
        with self.lock:
            rank = self.here.rank
            if not name.endswith(("Release", "Unmap", "Free", "Unbind")):
                self.calls[rank] += 1
                if (rank, self.calls[rank]) == self.failing:
                    self.failed = name
                    raise cuda.DriverError(f"{name} returned CUDA_ERROR_NOT_PERMITTED")
            try:
                return getattr(self, name)(rank, *args)
            except Exception as error:
                self.violations.append(f"{name}: {error!r}")
                raise

    def held(self):
        return self.handles or self.mapped or self.bound

    def _handle(self, rank, thing):
        self.objects[id(thing)] = thing
        self.handles[rank, handle := next(self.ids)] = thing
        return handle

    def _kind(self, handle_type):
        assert int(handle_type) == (8 if self.fabric else 1)

    def cuMemGetAllocationGranularity(self, rank, properties, flags):
        return GRANULE

    cuMulticastGetGranularity = cuMemGetAllocationGranularity

    def cuMemAddressReserve(self, rank, size, alignment, address, flags):
        assert size % GRANULE == 0 and alignment & (alignment - 1) == 0 and flags == 0
        self.reserved[rank, address := next(self.ids) << 32] = size
        return address

    def cuMemAddressFree(self, rank, address, size):
        assert self.reserved.pop((rank, address)) == size and (rank, address) not in self.mapped

    def cuMemCreate(self, rank, size, properties, flags):
        assert size % GRANULE == 0 and properties.location.id == rank
        self._kind(properties.requestedHandleTypes)
        return self._handle(rank, SimpleNamespace(size=size, owner=rank, devices=None))

    def cuMulticastCreate(self, rank, properties):
        assert properties.size % GRANULE == 0 and properties.numDevices == RANKS
        self._kind(properties.handleTypes)
        return self._handle(rank, SimpleNamespace(size=properties.size, owner="all", devices=set()))

    def cuMemRelease(self, rank, handle):
        del self.handles[rank, handle]

    def cuMemExportToShareableHandle(self, rank, handle, handle_type, flags):
        self._kind(handle_type)
        name = id(self.handles[rank, handle]).to_bytes(64, "little")
        if self.fabric:
            buffer = ctypes.create_string_buffer(name)
            return SimpleNamespace(getPtr=lambda: ctypes.addressof(buffer))
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(name)
            return os.dup(file.fileno())

    def cuMemImportFromShareableHandle(self, rank, shared, handle_type):
        self._kind(handle_type)
        name = shared if self.fabric else os.pread(shared, 64, 0)
        return self._handle(rank, self.objects[int.from_bytes(name, "little")])

    def cuMulticastAddDevice(self, rank, handle, device):
        devices = self.handles[rank, handle].devices
        assert device == rank and device not in devices
        devices.add(device)

    def cuMulticastBindMem(self, rank, handle, offset, memory, memory_offset, size, flags):
        assert len(self.handles[rank, handle].devices) == RANKS, "this would block"
        assert self.handles[rank, memory].owner == rank and size % GRANULE == 0
        self.bound.add((rank, handle))

    def cuMulticastUnbind(self, rank, handle, device, offset, size):
        assert (rank, handle) in self.handles and device == rank
        self.bound.remove((rank, handle))

    def cuMemMap(self, rank, address, size, offset, handle, flags):
        thing = self.handles[rank, handle]
        assert thing.devices is None or len(thing.devices) == RANKS, "this would block"
        assert self.reserved[rank, address] == size == thing.size and offset == 0
        assert self.mapped.setdefault((rank, address), thing) is thing

    def cuMemSetAccess(self, rank, address, size, access, count):
        assert (rank, address) in self.mapped and access[0].location.id == rank
        self.accessible.add((rank, address))

    def cuMemUnmap(self, rank, address, size):
        del self.mapped[rank, address]
        self.accessible.discard((rank, address))


def on_all_ranks(driver, monkeypatch, work):
    def context(device):
        driver.here.rank = device.index
        return contextlib.nullcontext()

    monkeypatch.setattr(cuda, "call", driver.call)
    monkeypatch.setattr(cuda, "context", context)
    store, descriptors = dist.HashStore(), len(os.listdir("/proc/self/fd"))
    topology = Topology(tuple(Member(f"host{r * driver.fabric}") for r in range(RANKS)))

    def on_rank(rank):
        driver.here.rank = rank
        bootstrap = Bootstrap(store, "g", rank, range(RANKS), 20, lambda error: error)
        facts = {"rank": rank, "size": RANKS, "device": torch.device("cuda", rank)}
        return work(SimpleNamespace(bootstrap=bootstrap, topology=topology, **facts))

    with ThreadPoolExecutor(RANKS) as pool:
        results = list(pool.map(on_rank, range(RANKS)))
    assert driver.violations == []
    assert not driver.held() and not driver.reserved
    assert len(os.listdir("/proc/self/fd")) == descriptors
    return results


@pytest.mark.parametrize("fabric", [False, True])
def test_set_up_suspend_resume_and_close(fabric, monkeypatch):
    driver = StrictDriver(fabric)

    def work(group):
        def owners():
            places = [(group.rank, address) for address in (*window.addresses, window.multicast)]
            return [driver.mapped[place].owner for place in places if place in driver.accessible]

        window = VmmWindow(group, 3 << 20)
        window.bind_multicast()
        before = owners(), window.device_bytes(), window.multicast
        window.suspend()
        group.bootstrap.exchange("suspended")
        assert not any(group.bootstrap.exchange("looked", bool(driver.held())))
        window.resume()
        assert before == (owners(), 4 << 20, window.multicast)
        window.close()
        return before[0]

    assert on_all_ranks(driver, monkeypatch, work) == [[0, 1, 2, "all"]] * RANKS


def test_a_bind_that_never_returns_has_a_deadline(monkeypatch):
    driver, released = StrictDriver(fabric=True), threading.Event()

    def call(name, *args, real=driver.call):
        if name == "cuMulticastAddDevice" and driver.here.rank == 1:
            released.wait()
            return None
        return real(name, *args)

    def work(group):
        with (
            contextlib.closing(VmmWindow(group, GRANULE)) as window,
            pytest.raises(CommError) as caught,
        ):
            window.bind_multicast()
        return str(caught.value)

    monkeypatch.setattr(driver, "call", call)
    monkeypatch.setattr("commkit.memory.vmm._MULTICAST_SECONDS", 0.2)
    errors = on_all_ranks(driver, monkeypatch, work)
    released.set()
    assert all("NCCL_NVLS_ENABLE=0" in error for error in errors), errors


@pytest.mark.parametrize("fabric", [False, True])
@pytest.mark.parametrize("failing_rank", [0, 2])
def test_each_step_fails_in_turn(fabric, failing_rank, monkeypatch):
    def work(group):
        try:
            with contextlib.closing(VmmWindow(group, GRANULE)) as window:
                window.bind_multicast()
        except UnsupportedError as error:
            return str(error)

    for step in itertools.count(1):
        driver = StrictDriver(fabric, step, failing_rank)
        (outcome,) = set(on_all_ranks(driver, monkeypatch, work))
        if not driver.failed:
            break
        assert f"on rank {failing_rank}: {driver.failed} returned" in outcome
    assert outcome is None and step > 20
