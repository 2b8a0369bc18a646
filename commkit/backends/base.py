"""What a provider is."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from commkit.call import Call, Kind, Runner
from commkit.errors import UnsupportedError
from commkit.fusion import FusedOutput, FusionParams
from commkit.group.group import Group

DEFAULT_ALGORITHM = "default"


class CommBackend(ABC):
    """A provider of collectives. Define `name`, `why_unavailable`, and any of the ops.

    When commkit calls an op, the arguments have been checked, tensors are contiguous, and `group`
    has `rank`, `size`, `ranks` and `device`. Fused ops are built around the plain ones.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """What callers pass as `backend`."""

    @abstractmethod
    def why_unavailable(self, group: Group) -> str | None:
        """None if this rank can take part. Must not communicate: commkit collects the answers."""

    def all_reduce(
        self,
        tensor: Tensor,
        group: Any = None,
        op: Any = ReduceOp.SUM,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        raise self._lacks("all_reduce")

    def all_gather(
        self, tensor: Tensor, group: Any = None, dim: int = -1, *, out: Tensor | None = None
    ) -> Tensor:
        raise self._lacks("all_gather")

    def all_gather_into_tensor(self, output: Tensor, input: Tensor, group: Any = None) -> None:
        raise self._lacks("all_gather_into_tensor")

    def reduce_scatter(
        self, tensor: Tensor, group: Any = None, *, out: Tensor | None = None
    ) -> Tensor:
        raise self._lacks("reduce_scatter")

    def all_to_all_single(self, output: Tensor, input: Tensor, group: Any = None) -> None:
        raise self._lacks("all_to_all_single")

    def token_all_gather(
        self, tensor: Tensor, group: Any, scattered_num_tokens: Any, *, out: Tensor | None = None
    ) -> Tensor:
        raise self._lacks("token_all_gather")

    def token_reduce_scatter(
        self, tensor: Tensor, group: Any, scattered_num_tokens: Any, *, out: Tensor | None = None
    ) -> Tensor:
        raise self._lacks("token_reduce_scatter")

    def fused_all_reduce(
        self,
        tensor: Tensor | None,
        rank: int,
        group: Any,
        fusion_params: FusionParams | None = None,
    ) -> Tensor | FusedOutput:
        raise self._lacks("fused_all_reduce")

    def fused_reduce_scatter(
        self,
        tensor: Tensor | None,
        rank: int,
        group: Any,
        fusion_params: FusionParams | None = None,
    ) -> Tensor | FusedOutput:
        raise self._lacks("fused_reduce_scatter")

    def fused_all_gather(
        self,
        tensor: Tensor,
        rank: int,
        group: Any,
        dim: int = -1,
        fusion_params: FusionParams | None = None,
    ) -> Tensor | FusedOutput:
        raise self._lacks("fused_all_gather")

    def fused_parallel_qknorm(
        self,
        q: Tensor,
        k: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        group: Any = None,
        eps: float = 1e-6,
    ) -> None:
        raise self._lacks("fused_parallel_qknorm")

    # Provisional: the hooks below, and Call, may change between releases. Their answers must be
    # the same on all ranks.

    algorithms: tuple[str, ...] = (DEFAULT_ALGORITHM,)

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        defined = getattr(type(self), call.op) is not getattr(CommBackend, call.op)
        return None if defined else f"it does not define {call.op}"

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return not call.adds

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        """None keeps the provider out of automatic selection."""
        return None

    def set_up(self, group: Group) -> None:  # noqa: B027
        """Collective, when a route first picks it. All ranks raise UnsupportedError, or none."""

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        """What runs the call, now and whenever it comes again."""
        method = getattr(self, call.op)
        if call.kind == Kind.QK_NORM:
            return lambda q, k, q_weight, k_weight, eps: method(
                q, k, q_weight, k_weight, group, eps
            )
        if call.op in ("all_gather_into_tensor", "all_to_all_single"):
            return lambda x, out: method(out, x, group)
        if call.fusion:

            def run_fused(x: Tensor | None, params: FusionParams, out: FusedOutput) -> None:
                result = method(x, group.rank, group, fusion_params=params)
                result = FusedOutput(reduced=result) if isinstance(result, Tensor) else result
                for field, target in vars(out).items():
                    if target is not None:
                        target.copy_(getattr(result, field))

            return run_fused

        details: tuple[object, ...] = ()
        if call.op == "all_gather":
            details = (call.dim,)
        elif call.op.startswith("token_"):
            details = (list(call.counts),)
        elif call.reduce_op != "SUM":
            details = (getattr(ReduceOp, call.reduce_op),)
        takes_out = "out" in inspect.signature(method).parameters

        def run(x: Tensor, out: Tensor) -> None:
            result = method(x, group, *details, **({"out": out} if takes_out else {}))
            if result is not out:
                out.copy_(result)

        return run

    def _lacks(self, op: str) -> UnsupportedError:
        return UnsupportedError(f"{self.name} does not define {op}")
