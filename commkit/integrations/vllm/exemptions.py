"""What vLLM keeps for itself, because commkit has nothing to put in its place."""

from typing import TYPE_CHECKING

from commkit.backends.windowed import MAX_RANKS_ON_HOST

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Their own kernels run on the buffers of vLLM's custom all-reduce, or of its FlashInfer one.
_ON_VLLMS_ALL_REDUCE = "DeepseekV41", "MuseSpark", "Inkling"
# It leaves its sums to the next norm only where `fuse_allreduce_rms` is on.
_ON_VLLMS_FUSION = ("MistralLarge4",)
_has_been_elastic = False


def architecture(config: "VllmConfig | None") -> str:
    return config.model_config.architecture if config and config.model_config else ""


def has_been_elastic(config: "VllmConfig | None") -> bool:
    """Elastic expert parallelism takes only vLLM's communicator, also in groups that come later."""
    global _has_been_elastic
    _has_been_elastic |= bool(config and config.parallel_config.enable_elastic_ep)
    return _has_been_elastic


def needs_vllms_fusion(config: "VllmConfig") -> bool:
    """Across hosts it is not known yet whether commkit will have a kernel."""
    parallel = config.parallel_config
    spans_hosts = parallel.nnodes > 1 or parallel.tensor_parallel_size > MAX_RANKS_ON_HOST
    return (
        spans_hosts
        or parallel.enable_elastic_ep
        or architecture(config).startswith(_ON_VLLMS_FUSION)
    )


def needs_vllms_all_reduce(config: "VllmConfig | None") -> bool:
    return architecture(config).startswith(_ON_VLLMS_ALL_REDUCE)
