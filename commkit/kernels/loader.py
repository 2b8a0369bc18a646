"""Kernels as functions of the CUDA driver, compiled side by side where several are needed."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from commkit.core import cuda
from commkit.errors import CommError
from commkit.group.group import Group, refuse_during_capture
from commkit.kernels import compiler
from commkit.kernels.kernel import Kernel


@dataclass(slots=True)
class Function:
    handle: object = None


# Kept until the process ends, like the cache on disk: bounded by the kernels that it uses.
_functions: dict[tuple[Kernel, torch.device], Function] = {}
_thread = threading.local()
_EMPTY_KERNEL = 'extern "C" __global__ void commkit_empty() {}'
_refusals: dict[torch.device, str | None] = {}


def why_cannot_load(group: Group) -> str | None:
    """Tried once on an empty kernel: NVRTC may not know the GPU, or the driver may be too old."""
    if group.device not in _refusals:
        refuse_during_capture(group.device, "compile or load a kernel")
        arch, _refusals[group.device] = _arch(group), None
        try:
            image = compiler.cubin(_EMPTY_KERNEL, arch, group.config.cache_dir)
            with cuda.context(group.device):
                _load_image(image, "commkit_empty")
        except (CommError, RuntimeError) as error:  # the bindings raise this for a missing function
            cause = str(error).partition("\n")[0].rstrip(":")
            _refusals[group.device] = (
                f"no kernel loads on {arch} ({cause}); update NVRTC or the driver"
            )
    return _refusals[group.device]


def load(kernel: Kernel, group: Group) -> Function:
    """Inside `together`, the function is ready when that ends."""
    function = _functions.setdefault((kernel, group.device), Function())
    if function.handle is None:
        refuse_during_capture(group.device, "compile or load a kernel")
        if (waiting := getattr(_thread, "waiting", None)) is None:
            _load_all({kernel: function}, group)
        else:
            waiting[kernel] = function
    return function


@contextlib.contextmanager
def together(group: Group) -> Iterator[None]:
    outer, waiting = getattr(_thread, "waiting", None), dict[Kernel, Function]()
    _thread.waiting = waiting
    try:
        yield
    finally:
        _thread.waiting = outer
    if waiting:
        _load_all(waiting, group)


def _load_all(functions: dict[Kernel, Function], group: Group) -> None:
    topology, kernels = group.topology, list(functions)
    neighbours = next(host for host in topology.hosts if group.rank in host)
    # The ranks of a host start at different kernels, and take the rest from each other's work.
    first = neighbours.index(group.rank) * len(kernels) // len(neighbours)
    kernels = kernels[first:] + kernels[:first]
    jobs = [(kernel.source, _arch(group)) for kernel in kernels]
    images = compiler.cubins(jobs, group.config.cache_dir, len(neighbours))
    with cuda.context(group.device):
        for kernel, image in zip(kernels, images, strict=True):
            functions[kernel].handle = _load_image(image, kernel.entry)


def _arch(group: Group) -> str:
    return compiler.arch_of(group.topology.members[group.rank].capability)


def _load_image(image: bytes, entry: str) -> object:
    handle = cuda.call("cuModuleGetFunction", cuda.call("cuModuleLoadData", image), entry.encode())
    cuda.call("cuFuncLoad", handle)  # a lazy load would wait for running kernels
    return handle
