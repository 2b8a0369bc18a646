"""Hands plans to the CUDA driver."""

import ctypes
from functools import cached_property

from commkit import _torch, cuda
from commkit.call import FLOATS, Call, Runner, size_class
from commkit.group.group import Group, Resource
from commkit.kernels import compiler, loader, plans
from commkit.kernels.kernel import Tiling
from commkit.kernels.plans import Plan, Target, WindowView
from commkit.kernels.tilings import Hardware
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
        config.blockDimX, config.attrs, config.numAttrs = (
            tiling.threads,
            attributes,
            len(attributes),
        )
        self.blocks = self.stream = 0


class Launcher(Resource):
    """A group's launches. What a size class shares is kept, so that a new size costs little."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._known: dict[object, tuple[loader.Function, ctypes.Structure, _Grid]] = {}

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
        if call.dtype not in FLOATS or why_no_kernels(self._group):
            return None
        plan = plans.plan_or_refusal(size_class(call), protocol, self.local_target)
        return None if isinstance(plan, str) else self.runner(plan, call)

    def runner(self, plan: Plan, call: Call, workspace: Workspace | None = None) -> Runner:
        """All that can be done once is done here; a call fills in its tensors and launches."""
        group, key = self._group, (plan, workspace and workspace.view)
        if (known := self._known.get(key)) is None or known[0].handle is None:
            template = plan.arguments(WindowView(*workspace.view) if workspace else WindowView())
            grid = _Grid(plan.kernel.tiling, group.config.pdl and group.topology.capability >= 90)
            known = self._known[key] = loader.load(plan.kernel, group), template, grid
        function, template, grid = known
        args = type(template).from_buffer_copy(template)
        blocks, config = plan.set_sizes(args, call), grid.config
        fill = call.operation.setter(call, plan.kernel, group)
        pointer = ctypes.c_void_p(ctypes.addressof(args))
        launch, device = cuda.bindings().cuLaunchKernelEx, group.device.index
        current_device, current_stream = _torch.current_device, _torch.current_stream

        def run(*operands: object) -> None:
            fill(args, *operands)
            if workspace is not None:
                if workspace.report.fault:
                    workspace.raise_fault()
                args.launch_id = workspace.next_launch_id()
            if (stream := current_stream(device)) != grid.stream:
                config.hStream = grid.stream = stream
            if blocks != grid.blocks:
                config.gridDimX = grid.blocks = blocks
            parameters = ctypes.addressof(pointer)
            if current_device() != device or launch(config, function.handle, parameters, 0)[0]:
                with cuda.context(group.device):  # this thread has another context, or none yet
                    cuda.call("cuLaunchKernelEx", config, function.handle, parameters, 0)

        return run

    def close(self) -> None:
        self._known.clear()


def launcher_of(group: Group) -> Launcher:
    return group.find(Launcher) or group.keep(Launcher, Launcher(group))
