"""Every private or version-dependent name of torch that commkit uses, each with its reason."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import profiler
from torch.distributed import distributed_c10d as c10d
from torch.utils import _python_dispatch

F = TypeVar("F", bound=Callable[..., object])

# Newer releases renamed these and warn of the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def global_ranks(group: dist.ProcessGroup) -> tuple[int, ...] | None:
    """None for a group outside torch's registry, where the public function raises."""
    ranks = c10d._world.pg_group_ranks.get(group)
    return None if ranks is None else tuple(ranks)


def registered_group(name: str) -> dist.ProcessGroup | None:
    """No public function finds a group by its name."""
    return next((group for group, known in c10d._world.pg_names.items() if known == name), None)


class _Ranks(dict[int, int]):
    """Unlike a dict, it can be watched."""


def on_destroy(group: dist.ProcessGroup, callback: Callable[[], object]) -> None:
    """torch has no hook for this, but it drops a registered group's ranks when it destroys it."""
    table = c10d._world.pg_group_ranks
    if not isinstance(table[group], _Ranks):
        table[group] = _Ranks(table[group])
    weakref.finalize(table[group], callback).atexit = False


def add_backend(group: dist.ProcessGroup, kind: str, backend: object, *devices: str) -> None:
    """For a group outside torch's registry: `new_group` would need every rank of the world."""
    backend_type = getattr(dist.ProcessGroup.BackendType, kind.upper())
    group._set_default_backend(backend_type)
    for device in devices:
        group._register_backend(torch.device(device), backend_type, backend)  # type: ignore[arg-type]


def own_connection(store: Any) -> dist.Store:
    """The same store, on a new connection. torch's stubs lack the method."""
    return store.clone()


def nccl_options(timeout: object) -> "dist.ProcessGroupNCCL.Options":
    """The options have no public field for the timeout."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout  # type: ignore[assignment]
    return options


# The public forms of these cost microseconds of a small call. Builds without CUDA lack them.
def _cuda_only(module: object, name: str) -> Callable[..., int]:
    return getattr(module, name, None)  # type: ignore[return-value]


current_device = _cuda_only(torch._C, "_cuda_getDevice")
current_stream = _cuda_only(torch._C, "_cuda_getCurrentRawStream")
is_capturing = _cuda_only(torch._C, "_cuda_isCurrentStreamCapturing")


def hold_stream(cycles: int) -> None:
    """Keeps the current stream busy, which nothing public does for a given time."""
    torch.cuda._sleep(cycles)


def is_profiling() -> bool:
    """Reads a flag that torch keeps for this, since `record_function` costs microseconds."""
    return profiler._is_profiler_enabled


_guards: ModuleType = torch._C._dynamo.guards  # whose stubs are out of date
# Inductor's allocators, which skip the dispatcher: (shape, strides, dtype).
empty_on_cpu: Callable[..., Tensor] = _guards._empty_strided_cpu
empty_on_current_gpu: Callable[..., Tensor] = _guards._empty_strided_cuda


@contextlib.contextmanager
def without_callers_modes() -> Iterator[None]:
    """Turns off the default device and all other modes, for which there is no public switch."""
    with torch._C.DisableTorchFunction(), without_dispatch_modes(), torch.inference_mode(False):
        yield


def has_dispatch_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    return _python_dispatch._disable_current_modes()


@contextlib.contextmanager
def beneath_dispatch_modes(mode: _python_dispatch.TorchDispatchMode) -> Iterator[None]:
    """Enters a mode that sees each operator after the caller's own modes have."""
    with _python_dispatch._disable_current_modes() as callers, mode:
        for each in reversed(callers):
            _python_dispatch._push_mode(each)
        try:
            yield
        finally:
            for _ in callers:
                _python_dispatch._pop_mode()


def has_no_values(tensors: Iterable[Tensor]) -> bool:
    """Whether any is a meta tensor or a fake one."""
    return any(x.is_meta or isinstance(x, FakeTensor) for x in tensors)


def is_only_traced(tensors: Iterable[Tensor]) -> bool:
    """Whether an operator on these is for torch's tracers alone."""
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.FAKE, keys.PROXY))
    return has_no_values(tensors) or any(mode is not None for mode in modes)


def schema_of(operator: Any) -> tuple[dict[str, Any], int]:
    """An operator's parameters with their defaults, and the number of its results."""
    schema = operator._schema
    return {each.name: each.default_value for each in schema.arguments}, len(schema.returns)


def finished_work() -> object:
    """A Work as the operators of c10d return it."""
    future: torch.futures.Future = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def profiler_range(name: str, tensors: list[Tensor]) -> Any:
    """A range that has the tensors' shapes, which `record_function` cannot give."""
    return torch._C._profiler._RecordFunctionFast(name, tensors)


def constant(function: F) -> F:
    """torch.compiler.assume_constant_result, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def real_object(value: object) -> object:
    """Newer releases of Dynamo pass a stand-in for a ProcessGroup."""
    return getattr(value, "real_obj", value)


@constant
def dynamo_guards_groups() -> bool:
    """Older releases guard on a ProcessGroup unasked, and cannot trace its id()."""
    from torch._dynamo.variables import distributed

    return hasattr(distributed, "ProcessGroupVariable")


def keep_in_graphs(name: str, library: torch.library.Library) -> None:
    """Gives an op an effect, or Inductor would drop it on a rank whose result has no rows."""
    from torch._library.effects import EffectType

    torch.library._register_effectful_op(name, EffectType.ORDERED, lib=library)


def current_tracer() -> object | None:
    """What records the graph that is being traced, if any."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    return mode.tracer if mode else None
