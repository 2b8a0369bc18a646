"""The provider of last resort: sockets, with CUDA tensors staged through the host."""

import time
import traceback

import torch
import torch.distributed as dist
from torch import Tensor

from commkit.backends import cost
from commkit.backends.distributed import DistributedBackend
from commkit.core.call import Call, Runner
from commkit.core.op import traffic_of
from commkit.core.signature import origin_of
from commkit.errors import CommTimeoutError, UnsupportedError
from commkit.group.communicators import Communicator, GlooCommunicator
from commkit.group.group import Group, is_capturing


class GlooBackend(DistributedBackend):
    name = "gloo"

    def why_unavailable(self, group: Group) -> str | None:
        return None if dist.is_gloo_available() else "this build of torch has no gloo"

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        link = cost.LINKS["cpu"]
        trips, sent, _ = traffic_of(call)
        if not self.is_exact(call, algorithm):  # a ring
            return cost.transfer_us(link, 2 * (group.size - 1), sent)
        if call.counts and len(group.topology.hosts) > 1:  # a message for each peer
            trips *= group.size - 1
        return cost.transfer_us(link, trips, sent, 0.5 if call.adds else 1)

    def could_win(self, group: Group) -> bool:
        return not group.topology.on_gpu

    def communicator(self, group: Group) -> Communicator:
        return GlooCommunicator.of(group)

    def guarded(self, run: Runner, call: Call, group: Group) -> Runner:
        communicator, origin = self.communicator(group), origin_of(call)

        def on_host(x: Tensor, out: Tensor) -> None:
            communicator.entered = time.monotonic(), origin
            try:
                run(x, out)
            except RuntimeError as error:
                if "gloo" not in str(error).lower():
                    raise
                # The group keeps its failure, whose frames would keep gloo's threads and sockets.
                traceback.clear_frames(error.__traceback__)
                message = f"{group.name}: {origin} on gloo lost a peer or timed out: {error}"
                raise group.fail(CommTimeoutError(message)) from error
            finally:
                communicator.entered = None

        def staged(x: Tensor, out: Tensor) -> None:
            if is_capturing(group.device):
                raise UnsupportedError(f"{origin} runs on gloo, which no CUDA graph can capture")
            result = torch.empty_like(out, device="cpu")
            on_host(x.cpu(), result)
            out.copy_(result)

        return staged if group.topology.on_gpu else on_host
