"""vLLM's CUDA platform, with commkit's communicator."""

from vllm.platforms.cuda import CudaPlatform


class CommkitPlatform(CudaPlatform):
    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "commkit.integrations.vllm_communicator.CommkitCommunicator"
