"""vLLM's platform plug-in. It imports nothing of vLLM, and does nothing without COMMKIT_VLLM=1."""

from commkit.config import read_flag


def platform_plugin() -> str | None:
    return (
        "commkit.integrations.vllm_platform.CommkitPlatform" if read_flag("COMMKIT_VLLM") else None
    )
