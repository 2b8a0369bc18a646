"""Runs the local kernels of compositions in the simulator, on the CPU ranks' own tensors."""

import contextlib
from unittest import mock

from commkit.core.size_classes import size_class
from commkit.kernels import plans, specs
from commkit.kernels.tilings import Hardware
from commkit.selection.recipes import GroupSite
from sim.simulator import OUTPUT, Counts, Simulator, tensors_in


@contextlib.contextmanager
def simulated_steps():
    """Gives the protocols of the steps that have run."""
    ran = set()

    def local_kernel(site, call, protocol="none"):
        plan = specs.plan_or_refusal(size_class(call), protocol, plans.Target(1, Hardware(2, 90)))
        if protocol not in specs.STEPS or isinstance(plan, str):
            return None

        def run(*operands):
            sim = Simulator(1, seed=len(ran))
            args, blocks = sim._arguments(plan, call, plans.WindowView(), operands)
            sim._regions += [(x, -1, OUTPUT) for x in tensors_in(*operands)]
            sim._launch(plan, args, blocks, 0, 0, Counts())
            sim.run(check=False)
            ran.add(protocol)

        return run

    with mock.patch.object(GroupSite, "local_kernel", local_kernel):
        yield ran
