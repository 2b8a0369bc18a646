"""Hands plans to the CUDA driver."""

import ctypes
from functools import cached_property

from commkit.core import cuda, torch_private
from commkit.core.caches import BoundedDict
from commkit.core.call import Binder, Call, Runner
from commkit.core.signature import origin_of
from commkit.core.size_classes import size_class
from commkit.group.group import Group
from commkit.group.resource import Resource
from commkit.kernels import compiler, loader, specs
from commkit.kernels.kernel import Tiling
from commkit.kernels.plans import Launch, Plan, Target, WindowView
from commkit.kernels.tilings import Hardware
from commkit.memory.heap import Heap
from commkit.memory.workspace import Workspace


def why_no_kernels(group: Group) -> str | None:
    if not group.topology.on_gpu:
        return cuda.NEEDS_CUDA
    if group.topology.capability < compiler.MIN_CAPABILITY:
        return f"it needs sm_80 or later, and the group has sm_{group.topology.capability}"
    return (
        None if group.is_described else compiler.why_no_compiler() or loader.why_cannot_load(group)
    )


class _Grid:
    """A launch configuration, and the blocks and the stream that it was last given."""

    def __init__(self, tiling: Tiling, dependent: bool) -> None:
        driver, attributes = cuda.bindings(), []
        ids = driver.CUlaunchAttributeID
        if dependent:
            attributes.append(attribute := driver.CUlaunchAttribute())
            attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
        if tiling.cluster > 1:
            attributes.append(attribute := driver.CUlaunchAttribute())
            attribute.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = attribute.value.clusterDim
            size.x, size.y, size.z = tiling.cluster, 1, 1
        self.config = config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX = tiling.threads
        config.attrs = attributes
        config.numAttrs = len(attributes)
        self.blocks = self.stream = 0


def _binder(plan: Plan, group: Group, workspace: Workspace | None) -> Binder:
    """Each step does all that it can: once for the class, once for a size, once for a launch."""
    kernel, function = plan.kernel, loader.load(plan.kernel, group)
    template = plan.arguments(WindowView(*workspace.view) if workspace else WindowView())
    grid = _Grid(kernel.tiling, group.config.pdl and group.topology.capability >= 90)
    launch, config, device = cuda.bindings().cuLaunchKernelEx, grid.config, group.device.index
    current_device, current_stream = torch_private.current_device, torch_private.current_stream
    copy = type(template).from_buffer_copy

    def bind(call: Call) -> Runner:
        if function.handle is None:  # its load was put off, and may have failed
            loader.load(kernel, group)
        args = copy(template)
        blocks = plan.set_sizes(args, call)
        origin = origin_of(call)
        plan.set_origin(args, origin)
        call_hash = args.call
        if workspace is not None:
            workspace.reporter.bound[call_hash] = origin
        fill = plan.spec.filler(Launch(call, kernel, args, group.rank, group.find(Heap)))
        pointer = ctypes.c_void_p(ctypes.addressof(args))

        def run(*operands: object) -> None:
            fill(*operands)
            stream = current_stream(device)
            if stream != grid.stream:
                config.hStream = grid.stream = stream
            if workspace is not None:
                if workspace.report.fault:
                    workspace.raise_fault()
                args.launch_id = workspace.next_launch_id(stream, call_hash, origin)
            if blocks != grid.blocks:
                config.gridDimX = grid.blocks = blocks
            parameters = ctypes.addressof(pointer)
            if current_device() != device or launch(config, function.handle, parameters, 0)[0]:
                with cuda.context(group.device):  # this thread has another context, or none yet
                    cuda.call("cuLaunchKernelEx", config, function.handle, parameters, 0)

        return run

    return bind


class Launcher(Resource):
    """A group's launches."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._binders: BoundedDict[object, Binder] = BoundedDict(4096)

    @cached_property
    def target(self) -> Target:
        group, topology = self._group, self._group.topology
        return Target.of(group.config, group.size, topology.sms, topology.capability, topology.link)

    @cached_property
    def local_target(self) -> Target:
        """No link or workspace holds back a kernel that exchanges nothing."""
        topology = self._group.topology
        return Target(1, Hardware.under(self._group.config, topology.sms, topology.capability))

    def local(self, call: Call, protocol: str = "none") -> Runner | None:
        """The call's kernel without an exchange, or None where torch must do the work."""
        if why_no_kernels(self._group):
            return None
        plan = specs.plan_or_refusal(size_class(call), protocol, self.local_target)
        return None if isinstance(plan, str) else self.binder(plan)(call)

    def binder(self, plan: Plan, workspace: Workspace | None = None) -> Binder:
        key = plan, workspace and workspace.view
        return self._binders.get(key) or self._binders.keep(
            key, _binder(plan, self._group, workspace)
        )

    def close(self) -> None:
        self._binders.clear()


def launcher_of(group: Group) -> Launcher:
    return group.find(Launcher) or group.keep(Launcher, Launcher(group))
