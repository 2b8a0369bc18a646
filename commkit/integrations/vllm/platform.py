"""vLLM's CUDA platform, with commkit's communicator and its compiler pass."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from vllm.platforms.cuda import CudaPlatform

from commkit.core.config import read_config
from commkit.integrations.vllm import exemptions, hooks
from commkit.integrations.vllm.overrides import overriding
from commkit.version import __version__

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def fingerprint() -> str:
    """Differs wherever a compiled graph might."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    digest = hashlib.sha256(repr((sources, read_config().shared())).encode())
    return f"{__version__} {digest.hexdigest()[:16]}"


@overriding
class CommkitPlatform(CudaPlatform):
    @classmethod
    def get_device_communicator_cls(cls) -> str:
        from vllm.config import get_current_vllm_config_or_none  # which needs the platform

        is_elastic = exemptions.has_been_elastic(get_current_vllm_config_or_none())
        ours = None if is_elastic else hooks("communicator", "the collectives")
        return (
            f"{ours.__name__}.CommkitCommunicator"
            if ours
            else super().get_device_communicator_cls()
        )

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        ours = hooks("communicator", "the collectives") and hooks("passes", "the fused norm")
        return f"{ours.__name__}.CommkitPassManager" if ours else super().get_pass_manager_cls()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        super().apply_config_platform_defaults(vllm_config)
        passes = vllm_config.compilation_config.pass_config
        is_unset = not isinstance(passes.fuse_allreduce_rms, bool)
        if is_unset and not exemptions.needs_vllms_fusion(vllm_config):
            passes.fuse_allreduce_rms = False  # it would allocate, and then find nothing left
        if isinstance(vllm_config.additional_config, dict):  # part of the compile cache's key
            vllm_config.additional_config = vllm_config.additional_config | {
                "commkit": fingerprint()
            }
