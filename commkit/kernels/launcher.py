"""Hands plans to the CUDA driver."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from commkit.call import Runner
from commkit.group.group import Group, refuse_during_capture
from commkit.kernels import compiler
from commkit.kernels.arguments import WindowView, fixed_arguments, setter_for
from commkit.kernels.kernel import Kernel
from commkit.kernels.plans import Plan
from commkit.kernels.shapes import Hardware
from commkit.memory import cuda
from commkit.memory.workspace import Workspace

# Kept until the process ends, like the cache on disk: bounded by the kernels that it uses.
_functions: dict[tuple[Kernel, torch.device], Any] = {}


def hardware_of(group: Group) -> Hardware:
    return Hardware.under(group.config, group.topology.sms, group.topology.capability)


def load(kernel: Kernel, group: Group) -> Any:
    if (kernel, group.device) not in _functions:
        refuse_during_capture(group.device, "compile or load a kernel")
        arch = compiler.arch_of(group.topology.members[group.rank].capability)
        image = compiler.cubin(kernel.source, arch, group.config.cache_dir)
        with cuda.context(group.device):
            module = cuda.call("cuModuleLoadData", image)
            function = cuda.call("cuModuleGetFunction", module, kernel.entry.encode())
            cuda.call("cuFuncLoad", function)  # a lazy load would wait for running kernels
        _functions[kernel, group.device] = function
    return _functions[kernel, group.device]


def view_in(workspace: Workspace) -> WindowView:
    group, window = workspace.group, workspace.window
    report, ticks = ctypes.addressof(workspace.report), workspace.timeout_ticks
    return WindowView(group.rank, tuple(window.addresses), window.multicast, report, ticks)


def _launch_config(plan: Plan, dependent: bool) -> Any:
    driver, shape = cuda.bindings(), plan.kernel.shape
    attributes = []
    if dependent:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = (
            driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        attribute.value.programmaticStreamSerializationAllowed = 1
    if shape.cluster > 1:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = shape.cluster, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = plan.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = shape.threads, 1, 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def runner(
    plan: Plan,
    group: Group,
    workspace: Workspace | None = None,
    set_tensors: Callable[..., None] | None = None,
) -> Runner:
    """All that can be done once is done here; a call fills in its tensors and launches."""
    function = load(plan.kernel, group)
    args = fixed_arguments(plan, view_in(workspace) if workspace else WindowView())
    args.parameters = ctypes.c_void_p(ctypes.addressof(args))  # lives as long as `args`
    parameters = ctypes.addressof(args.parameters)
    config = _launch_config(plan, group.config.pdl and group.topology.capability >= 90)
    fill = set_tensors or setter_for(plan)
    launch, device = cuda.bindings().cuLaunchKernelEx, group.device.index
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    last_stream = 0

    def run(*tensors: object) -> None:
        nonlocal last_stream
        fill(args, *tensors)
        if workspace is not None:
            if workspace.report.fault:
                workspace.raise_fault()
            args.launch_id = workspace.next_launch_id()
        if (stream := current_stream(device)) != last_stream:
            config.hStream = last_stream = stream
        if current_device() != device or launch(config, function, parameters, 0)[0]:
            with cuda.context(group.device):  # this thread has another context, or none yet
                cuda.call("cuLaunchKernelEx", config, function, parameters, 0)

    return run
