"""A case with its inputs, which can be run on any provider and checked against the reference."""

from functools import cached_property, partial
from typing import Any

import torch

from commkit.cases.by_expert import CombineByExpertExamples, DispatchByExpertExamples
from commkit.cases.case import Case, Data
from commkit.cases.decoding import (
    MergeAttentionExamples,
    QkNormExamples,
    ShardedArgmaxExamples,
    ShardedTopkExamples,
)
from commkit.cases.examples import Examples
from commkit.cases.experts import MoeCombineExamples, MoeDispatchExamples, TupleGatherExamples
from commkit.cases.fused import (
    FusedAllReduceExamples,
    FusedGatherExamples,
    FusedScatterExamples,
    RmsNormExamples,
)
from commkit.cases.plain import (
    AllGatherExamples,
    AllReduceExamples,
    AllToAllExamples,
    BroadcastExamples,
    GatherExamples,
    GatherIntoTensorExamples,
    Int8WireExamples,
    PairExamples,
    ReduceScatterExamples,
    TokenGatherExamples,
    TokenScatterExamples,
)
from commkit.core.call import Call

EXAMPLES: dict[str, Examples] = {
    examples.name: examples
    for examples in (
        AllReduceExamples("all_reduce"),
        AllGatherExamples("all_gather"),
        GatherIntoTensorExamples("all_gather_into_tensor"),
        GatherExamples("gather"),
        TokenGatherExamples("token_all_gather"),
        TupleGatherExamples("token_all_gather_tuple"),
        ReduceScatterExamples("reduce_scatter"),
        TokenScatterExamples("token_reduce_scatter"),
        AllToAllExamples("all_to_all_single"),
        BroadcastExamples("broadcast"),
        PairExamples("send"),
        PairExamples("recv"),
        RmsNormExamples("all_reduce_rms_norm"),
        FusedAllReduceExamples("fused_all_reduce"),
        FusedScatterExamples("fused_reduce_scatter"),
        FusedGatherExamples("fused_all_gather"),
        QkNormExamples("fused_parallel_qknorm"),
        MergeAttentionExamples("merge_attention"),
        ShardedArgmaxExamples("sharded_argmax"),
        MoeDispatchExamples("moe_dispatch"),
        MoeCombineExamples("moe_combine"),
        DispatchByExpertExamples("moe_dispatch_by_expert"),
        CombineByExpertExamples("moe_combine_by_expert"),
        ShardedTopkExamples("sharded_topk"),
        Int8WireExamples("all_reduce_int8"),
    )
}


class Problem(Data):
    def __init__(
        self,
        case: Case,
        ranks: int,
        device: torch.device | str,
        seed: int = 0,
        any_order: bool = False,
    ) -> None:
        super().__init__(case, ranks, device, seed, any_order)
        self.examples = EXAMPLES[case.op]
        self.examples.draw(self)
        if self._device.type != "meta":
            self.refresh()

    def call_on(self, rank: int) -> Call:
        return self.examples.describe(self, rank)

    @cached_property
    def call(self) -> Call:
        """The call of rank 0."""
        return self.call_on(0)

    def run(self, rank: int, group: object = None, backend: object = None) -> Any:
        """Calls the public function."""
        self.backend = backend
        function = partial(self.examples.function, backend=backend)
        return self.examples.perform(self, rank, function, group)

    def expected(self, rank: int) -> Any:
        with torch.autocast(self._device.type, enabled=False):
            return self.examples.expected(self, rank)

    def check(self, rank: int, result: object) -> None:
        """Raises AssertionError unless `result` is within the contract."""
        self.examples.check(self, rank, result, self.expected(rank))
