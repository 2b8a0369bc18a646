"""vLLM's platform plug-in. Without COMMKIT_VLLM=1 it does nothing, and imports nothing."""

import importlib
import importlib.metadata
import os
from types import ModuleType

from commkit.core.config import log, read_flag

SUPPORTED = "0.35 and 0.36"
_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def platform_plugin() -> str | None:
    if not read_flag("COMMKIT_VLLM"):
        return None
    given = filter(None, os.environ.get(_RAY_PREFIXES, "").split(","))
    os.environ[_RAY_PREFIXES] = ",".join(dict.fromkeys([*given, "COMMKIT_"]))
    if not importlib.import_module("vllm.platforms").cuda_platform_plugin():
        log.warning("commkit does not take over anything: vLLM has found no CUDA GPU")
        return None
    platform = hooks("platform", "anything")
    return f"{platform.__name__}.CommkitPlatform" if platform else None


def hooks(module: str, what: str) -> ModuleType | None:
    """One of ours that builds on vLLM's. If those have moved, vLLM goes on without it."""
    try:
        return importlib.import_module(f"{__name__}.{module}")
    except (ImportError, AttributeError) as error:
        found = importlib.metadata.version("vllm")
        text = "commkit does not take over %s in vLLM %s (%s); it supports vLLM %s"
        log.warning(text, what, found, error, SUPPORTED)
        return None
