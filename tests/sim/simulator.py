"""Runs the product's launch plans on the CPU, with the shipped headers compiled by g++."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from helpers import start_counters_before

from commkit.cases.problem import Problem
from commkit.core.call import Place
from commkit.core.op import DryRun
from commkit.core.signature import origin_of
from commkit.kernels import plans, specs
from commkit.kernels.kernel import csrc
from commkit.kernels.tilings import Hardware
from commkit.memory.layout import lay_out
from commkit.memory.reports import Report

HOST = Path(__file__).parent / "host"
INPUT, OUTPUT, WINDOW, MULTICAST, REPORT, STATE = range(6)
MULTICAST_ADDRESS = 1 << 60
FLAGS = ["-std=c++20", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w"]
_built = tempfile.TemporaryDirectory(prefix="commkit-sim-")


class SimulationError(AssertionError):
    pass


class Counts(ctypes.Structure):
    """`peer_changes` counts a block's sends to another peer with no barrier before them."""

    _fields_ = [
        (name, ctypes.c_uint64) for name in ("sent_bytes", "trips", "peer_changes", "fences")
    ]


@functools.cache
def compiled(source, headers, optimise="-O0"):
    library = Path(_built.name, hashlib.sha256(f"{source}{headers}".encode()).hexdigest() + ".so")
    command = ["g++", *FLAGS, optimise, f"-I{HOST}", f"-I{headers}", "-xc++", "-", "-o", library]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:4000] + source
    return library


@functools.cache
def machine():
    library = compiled((HOST / "machine.cpp").read_text(), csrc(), "-O2")
    loaded = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    loaded.sim_run.restype = ctypes.c_char_p
    return loaded


@dataclass
class Queued:
    problem: Problem
    plan: plans.Plan | None
    results: dict  # by rank
    counts: dict
    rows: int = 0
    blocks: int = 0


class Launch(NamedTuple):
    rank: int
    stream: int
    source: str
    args: bytes
    grid: tuple  # blocks, threads, and blocks a cluster
    counts: Counts


def tensors_in(*values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(*value)
        elif hasattr(value, "__dataclass_fields__"):
            yield from tensors_in(*vars(value).values())


class Simulator:
    """W ranks. `queue` adds a call to every rank's stream, and `run` runs all that is queued."""

    timeout_ticks = 100

    def __init__(
        self,
        ranks,
        seed,
        *,
        multicast=False,
        paced=False,
        megabytes=8,
        sms=2,
        residency=2,
        wrap_at=None,
        headers=None,
        timeout=False,
    ):
        self.ranks, self.seed, self.headers = ranks, seed, headers or csrc()
        self._settings = (ctypes.c_uint64(seed), residency, timeout)
        self.target = plans.Target(ranks, Hardware(sms, 90), megabytes << 20, multicast, paced)
        self.reports = [Report() for _ in range(ranks)]
        self._allocate(wrap_at)
        self._queued, self._launches, self._regions = [], [], []

    def _allocate(self, wrap_at):
        nbytes = self.target.workspace_bytes
        self.layout = lay_out(nbytes, self.ranks)
        self.windows = torch.full((self.ranks, nbytes // 4), -1, dtype=torch.int32)
        self.windows[:, : self.layout.mailboxes // 4] = 0
        self.states = []  # apart from the windows, where those are on the host
        if wrap_at is not None:
            for window in self.windows:
                start_counters_before(wrap_at, 2, window, self.layout, self.ranks)

    def queue(
        self, case, algorithm="one_shot", *, ranks=None, stream=0, launch_id=None, problem=None
    ):
        any_order = algorithm == "in_switch"
        seed = self.seed + len(self._queued)
        queued = Queued(problem or Problem(case, self.ranks, "cpu", seed, any_order), None, {}, {})
        problem, operands = queued.problem, {}
        self._queued.append(queued)
        for rank in range(self.ranks):
            queued.results[rank], operands[rank] = _operands(problem, rank)
        if not problem.call.numel:
            return queued
        for rank in range(self.ranks) if ranks is None else ranks:
            own_launch_id = launch_id[rank] if isinstance(launch_id, tuple) else launch_id
            own_launch_id = own_launch_id or 2 * len(self._queued) + 1  # as if captured
            queued.counts[rank] = Counts()
            self._issue(queued, algorithm, operands, rank, stream, own_launch_id)
            owner = rank if algorithm == "direct" else -1
            self._regions += [(x, owner, INPUT) for x in tensors_in(*operands[rank])]
            self._regions += [(x, owner, OUTPUT) for x in tensors_in(queued.results[rank])]
        return queued

    def _plan(self, call, algorithm):
        return specs.plan(call, algorithm, self.target)

    def _issue(self, queued, algorithm, operands, rank, stream, launch_id):
        queued.plan = plan = self._plan(queued.problem.call, algorithm)
        call, heap = queued.problem.call_on(rank), _Heap(operands, rank)
        args, queued.blocks = self._arguments(plan, call, self._view(rank), operands[rank], heap)
        queued.rows, args.launch_id = args.rows, launch_id
        self._launch(plan, args, queued.blocks, rank, stream, queued.counts[rank])

    def _arguments(self, plan, call, view, operands, heap=None):
        """With the blocks to launch."""
        args = plan.arguments(view)
        blocks = plan.set_sizes(args, call)
        plan.set_origin(args, origin_of(call))
        plan.spec.filler(plans.Launch(call, plan.kernel, args, view.rank, heap))(*operands)
        return args, blocks

    def _launch(self, plan, args, blocks, rank, stream, counts):
        grid = blocks, plan.kernel.tiling.threads, plan.kernel.tiling.cluster
        self._launches.append(Launch(rank, stream, plan.kernel.source, bytes(args), grid, counts))

    def run(self, check=True):
        sim = machine()
        sources = list({launch.source for launch in self._launches})
        with ThreadPoolExecutor(2) as pool:
            paths = pool.map(lambda source: compiled(source, self.headers), sources)
        kernels = {source: ctypes.CDLL(str(p)) for source, p in zip(sources, paths, strict=True)}

        def region(address, nbytes, rank, kind):
            sim.sim_region(ctypes.c_uint64(address), ctypes.c_uint64(nbytes), rank, kind)

        sim.sim_begin(*self._settings)
        for rank, window in enumerate(self.windows):
            region(window.data_ptr(), window.nbytes, rank, WINDOW)
            region(ctypes.addressof(self.reports[rank]), ctypes.sizeof(Report), rank, REPORT)
        for rank, state in enumerate(self.states):
            region(state.data_ptr(), state.nbytes, rank, STATE)
        region(MULTICAST_ADDRESS, self.windows[0].nbytes, -1, MULTICAST)
        for x, rank, kind in self._regions:
            last = sum(
                (size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)
            )
            region(x.data_ptr(), (last + 1) * x.itemsize if x.numel() else 0, rank, kind)
        for rank, stream, source, args, grid, counts in self._launches:
            kernel = kernels[source]
            assert kernel.argument_bytes() == len(args)
            nbytes = ctypes.c_uint64(len(args))
            sim.sim_launch(rank, stream, kernel.entry, args, nbytes, *grid, ctypes.byref(counts))
        error = sim.sim_run(ctypes.CFUNCTYPE(None, ctypes.c_uint64)(self._watch)).decode()

        queued, self._queued, self._launches, self._regions = self._queued, [], [], []
        try:
            assert not error, error
            if check:
                self._check(queued)
        except AssertionError as failure:
            raise SimulationError(f"{failure} (W={self.ranks}, seed {self.seed})") from None

    def _watch(self, now_ns):
        """The hosts' watchdogs, while time passes and no thread can go on."""

    def _check(self, queued):
        assert not any(report.fault for report in self.reports), "a kernel reported a fault"
        for each in queued:
            for rank, result in each.results.items():
                each.problem.check(rank, result)
        self._check_windows()

    def _check_windows(self):
        layout = self.layout
        mailboxes = self.windows[:, layout.mailboxes // 4 : layout.staging.mailboxes // 4]
        assert mailboxes.min() == mailboxes.max() == -1, "a mailbox was left full"

    def _view(self, rank):
        addresses = tuple(window.data_ptr() for window in self.windows)
        multicast = MULTICAST_ADDRESS if self.target.multicast else 0
        report = ctypes.addressof(self.reports[rank])
        state = self.states[rank].data_ptr() if len(self.states) else addresses[rank]
        return plans.WindowView(rank, addresses, multicast, report, self.timeout_ticks, state)


class _Heap:
    """Takes each rank's operands for tensors from `empty`."""

    def __init__(self, operands, rank):
        self.addresses = [
            [x.data_ptr() for x in tensors_in(*operands[r])] for r in sorted(operands)
        ]
        self.own = self.addresses[rank]

    def locate(self, *tensors):
        places = [self.own.index(x.data_ptr()) for x in tensors]
        by_rank = [[addresses[place] for addresses in self.addresses] for place in places]
        return hash(tuple(places)), by_rank


def _operands(problem, rank):
    """The result so far, and what the op's runner is given."""
    given = []
    group = DryRun(Place(rank, problem.ranks), lambda *operands: given.extend(operands))
    with mock.patch("torch.empty_strided", _dirty):
        return problem.run(rank, group), given


def _dirty(*args, new=torch.empty_strided, **keywords):
    (tensor := new(*args, **keywords)).untyped_storage().fill_(0x7F)
    return tensor
