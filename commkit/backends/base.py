"""What a provider is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, overload

from torch import Tensor
from torch.distributed import ReduceOp

from commkit.backends.adapter import adapt, can_adapt
from commkit.core.call import Call, Runner
from commkit.core.catalog import FUNCTIONS
from commkit.core.experts import Dispatched
from commkit.core.numerics import ReduceOpLike
from commkit.errors import UnsupportedError
from commkit.fusions.params import FusedOutput, FusionParams, NormOutput
from commkit.fusions.quantisers import Quantiser
from commkit.group.group import Group
from commkit.group.membership import GroupLike


class CommBackend(ABC):
    """A provider of collectives. Define `name`, `why_unavailable`, and any of the ops.

    Each op is a method with the signature of its function, less `backend`; `help(commkit.<op>)`
    has the shapes. One that the provider does not define is built on those that it does. When
    commkit calls an op, the arguments have been checked, tensors are contiguous, and `group` is a
    Group.

    The hooks from `algorithms` to `bind` are optional. Their answers must be the same on all ranks.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """What callers pass as `backend`."""

    @abstractmethod
    def why_unavailable(self, group: Group) -> str | None:
        """None if this rank can take part. Must not communicate: commkit collects the answers."""

    algorithms: tuple[str, ...] = ("default",)

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        """None if the provider runs the call itself."""
        return (
            None if can_adapt(call) and self._defines(call.op) else f"it does not define {call.op}"
        )

    def is_exact(self, call: Call, algorithm: str) -> bool:
        """Whether it gives the bits of `commkit.reference`."""
        return not call.adds

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        """Its time for the largest call of a size class. None leaves its selection to tuning."""
        return None

    def set_up(self, group: Group) -> None:  # noqa: B027
        """Collective, when a route first picks it. All ranks raise UnsupportedError, or none."""

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        """What runs the call, now and whenever it comes again."""
        return adapt(self, call, group)

    def all_reduce(
        self,
        tensor: Tensor,
        group: GroupLike = None,
        op: ReduceOpLike = ReduceOp.SUM,
        *,
        out: Tensor | None = None,
        early_signal: bool | None = None,
        wire: str | None = None,
    ) -> Tensor:
        """The sum, or `op`, of every rank's tensor."""
        return self._function("all_reduce")(
            tensor, group, self, op, out=out, early_signal=early_signal, wire=wire
        )

    def all_gather(
        self, tensor: Tensor, group: GroupLike = None, dim: int = -1, *, out: Tensor | None = None
    ) -> Tensor:
        """Every rank's tensor, joined along `dim`."""
        return self._function("all_gather")(tensor, group, dim, self, out=out)

    def all_gather_into_tensor(
        self, output: Tensor, input: Tensor, group: GroupLike = None
    ) -> None:
        """Fills `output` with every rank's input, joined along dimension 0."""
        self._function("all_gather_into_tensor")(output, input, group, self)

    def gather(
        self, tensor: Tensor, dst: int, group: GroupLike = None, dim: int = -1
    ) -> Tensor | None:
        """An all-gather on rank `dst`, and None on the others."""
        return self._function("gather")(tensor, dst, group, dim, self)

    @overload
    def token_all_gather(
        self,
        tensor: Tensor,
        group: GroupLike,
        scattered_num_tokens: Sequence[int],
        *,
        out: Tensor | None = None,
    ) -> Tensor: ...

    @overload
    def token_all_gather(
        self,
        tensor: Sequence[Tensor],
        group: GroupLike,
        scattered_num_tokens: Sequence[int],
        *,
        out: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, ...]: ...

    def token_all_gather(
        self,
        tensor: Tensor | Sequence[Tensor],
        group: GroupLike,
        scattered_num_tokens: Sequence[int],
        *,
        out: Tensor | Sequence[Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """Every rank's rows, of one tensor or of each in a tuple."""
        return self._function("token_all_gather")(
            tensor, group, scattered_num_tokens, self, out=out
        )

    def reduce_scatter(
        self, tensor: Tensor, group: GroupLike = None, *, dim: int = 0, out: Tensor | None = None
    ) -> Tensor:
        """This rank's equal part of the sum."""
        return self._function("reduce_scatter")(tensor, group, self, dim=dim, out=out)

    def token_reduce_scatter(
        self,
        tensor: Tensor,
        group: GroupLike,
        scattered_num_tokens: Sequence[int],
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """This rank's rows of the sum."""
        return self._function("token_reduce_scatter")(
            tensor, group, scattered_num_tokens, self, out=out
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        group: GroupLike = None,
        *,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
    ) -> None:
        """Sends part r of `input` to rank r, and fills part r of `output` from it."""
        self._function("all_to_all_single")(
            output,
            input,
            group,
            self,
            output_split_sizes=output_split_sizes,
            input_split_sizes=input_split_sizes,
        )

    def broadcast(
        self, tensor: Tensor, src: int, group: GroupLike = None, *, out: Tensor | None = None
    ) -> Tensor:
        """The tensor of rank `src`."""
        return self._function("broadcast")(tensor, src, group, self, out=out)

    def send(self, tensor: Tensor, dst: int, group: GroupLike = None) -> None:
        """Sends `tensor` to rank `dst`."""
        self._function("send")(tensor, dst, group, self)

    def recv(self, out: Tensor, src: int, group: GroupLike = None) -> Tensor:
        """Fills `out` from rank `src`."""
        return self._function("recv")(out, src, group, self)

    def all_reduce_rms_norm(
        self,
        tensor: Tensor,
        norm_weight: Tensor,
        residual: Tensor | None = None,
        group: GroupLike = None,
        *,
        eps: float = 1e-06,
        weight_bias: float = 0.0,
        quant: Quantiser | None = None,
        out: FusedOutput | None = None,
        early_signal: bool | None = None,
        wire: str | None = None,
    ) -> NormOutput:
        """The sum plus `residual`, and its RMSNorm."""
        return self._function("all_reduce_rms_norm")(
            tensor,
            norm_weight,
            residual,
            group,
            eps=eps,
            weight_bias=weight_bias,
            quant=quant,
            backend=self,
            out=out,
            early_signal=early_signal,
            wire=wire,
        )

    def fused_all_reduce(
        self,
        tensor: Tensor | None,
        rank: int,
        group: GroupLike,
        fusion_params: FusionParams | None = None,
        *,
        out: FusedOutput | None = None,
        early_signal: bool | None = None,
        wire: str | None = None,
    ) -> Tensor | FusedOutput:
        """An all-reduce, with MoE before it and a norm and a quantiser after it."""
        return self._function("fused_all_reduce")(
            tensor, rank, group, self, fusion_params, out=out, early_signal=early_signal, wire=wire
        )

    def fused_reduce_scatter(
        self,
        tensor: Tensor | None,
        rank: int,
        group: GroupLike,
        fusion_params: FusionParams | None = None,
        *,
        out: FusedOutput | None = None,
        early_signal: bool | None = None,
    ) -> Tensor | FusedOutput:
        """A reduce-scatter with the work of `fusion_params` around it."""
        return self._function("fused_reduce_scatter")(
            tensor, rank, group, self, fusion_params, out=out, early_signal=early_signal
        )

    def fused_all_gather(
        self,
        tensor: Tensor,
        rank: int,
        group: GroupLike,
        dim: int = -1,
        fusion_params: FusionParams | None = None,
        *,
        out: FusedOutput | None = None,
        early_signal: bool | None = None,
    ) -> Tensor | FusedOutput:
        """An all-gather with the norms of `fusion_params` after it."""
        return self._function("fused_all_gather")(
            tensor, rank, group, dim, self, fusion_params, out=out, early_signal=early_signal
        )

    def fused_parallel_qknorm(
        self,
        q: Tensor,
        k: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        group: GroupLike = None,
        eps: float = 1e-06,
    ) -> None:
        """Norms q and k in place, each over its columns on all ranks."""
        self._function("fused_parallel_qknorm")(q, k, q_weight, k_weight, group, eps, self)

    def merge_attention(
        self, output: Tensor, lse: Tensor, group: GroupLike = None, *, scatter_heads: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Attention over the whole context, from each rank's over its part."""
        return self._function("merge_attention")(
            output, lse, group, scatter_heads=scatter_heads, backend=self
        )

    def sharded_argmax(
        self, logits: Tensor, vocab_start: int, group: GroupLike = None
    ) -> tuple[Tensor, Tensor]:
        """Each row's largest value over all ranks' columns, and its index."""
        return self._function("sharded_argmax")(logits, vocab_start, group, backend=self)

    def sharded_topk(
        self, logits: Tensor, k: int, vocab_start: int, group: GroupLike = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's k largest values over all ranks' columns, their indices, and its lse."""
        return self._function("sharded_topk")(logits, k, vocab_start, group, backend=self)

    def moe_dispatch(
        self,
        tensor: Tensor,
        expert_ids: Tensor,
        weights: Tensor | None = None,
        group: GroupLike = None,
        *,
        num_experts: int,
        max_tokens: int,
        scale: Tensor | None = None,
        quant: Quantiser | None = None,
        by_expert: bool = False,
        out: Dispatched | None = None,
    ) -> Dispatched:
        """Delivers each token to the ranks that hold its experts."""
        return self._function("moe_dispatch")(
            tensor,
            expert_ids,
            weights,
            group,
            num_experts=num_experts,
            max_tokens=max_tokens,
            scale=scale,
            quant=quant,
            by_expert=by_expert,
            backend=self,
            out=out,
        )

    def moe_combine(
        self, expert_output: Tensor, dispatched: Dispatched, *, out: Tensor | None = None
    ) -> Tensor:
        """Each of this rank's tokens, as the sum of its experts' rows."""
        return self._function("moe_combine")(expert_output, dispatched, out=out, backend=self)

    def _defines(self, op: str) -> bool:
        return getattr(type(self), op) is not getattr(CommBackend, op)

    def _function(self, op: str) -> Callable[..., Any]:
        if self._defines(op):  # its own method came here through super(), and would again
            raise UnsupportedError(f"{self.name} does not define {op}")
        return FUNCTIONS[op]


BackendLike = str | CommBackend | None


class AutoBackend(CommBackend):
    """Each op is the function of that name with `backend=None`."""

    name = "auto"

    def why_unavailable(self, group: Group) -> str | None:
        return None


_GLOBAL = AutoBackend()


def get_global_backend() -> CommBackend:
    """Returns the process's one automatic backend, which has every op as a method."""
    return _GLOBAL
