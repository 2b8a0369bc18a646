"""vLLM's platform plug-in. It imports nothing of vLLM, and does nothing without COMMKIT_VLLM=1."""

import importlib
import importlib.metadata
from types import ModuleType

from commkit.core.config import log, read_flag

SUPPORTED = "0.35"


def platform_plugin() -> str | None:
    if read_flag("COMMKIT_VLLM") and (platform := hooks("platform", "anything")):
        return f"{platform.__name__}.CommkitPlatform"
    return None


def hooks(module: str, what: str) -> ModuleType | None:
    """One of ours that builds on vLLM's. If those have moved, vLLM goes on without it."""
    try:
        return importlib.import_module(f"{__name__}.{module}")
    except (ImportError, AttributeError) as error:
        found = importlib.metadata.version("vllm")
        text = "commkit does not take over %s in vLLM %s (%s); it supports vLLM %s"
        log.warning(text, what, found, error, SUPPORTED)
        return None
