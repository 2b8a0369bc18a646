"""NVRTC, with a cache on disk that is keyed by content and published by rename."""

import contextlib
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from commkit.core.config import log
from commkit.errors import CommError
from commkit.kernels.kernel import headers

MIN_CAPABILITY = 80
# No contraction: the contract rounds each product before it is added.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")
_WITH_FP4 = (100, 103, 120, 121)
_DIGEST_BYTES = 32
_PATIENCE_SECONDS = 30.0  # with another builder; the slowest kernel takes about two


def arch_of(capability: int) -> str:
    return f"sm_{capability}a" if capability in _WITH_FP4 else f"sm_{capability}"


def _nvrtc(function: str, *args: object) -> Any:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, function)(*args)
    if status:
        raise CommError(f"{function} returned {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def why_no_compiler() -> str | None:
    try:
        _nvrtc("nvrtcVersion")
    except Exception as error:
        return f"NVRTC is missing ({error}); install a CUDA build of torch, or commkit[build]"
    return None


@cache
def _toolchain_digest() -> bytes:
    return hashlib.sha256(repr((_nvrtc("nvrtcVersion"), _OPTIONS, headers())).encode()).digest()


def compile_source(source: str, arch: str, output: str = "CUBIN") -> bytes:
    """`output` is CUBIN or PTX."""
    names, texts = ([text.encode() for text in side] for side in (headers(), headers().values()))
    program = _nvrtc("nvrtcCreateProgram", source.encode(), b"kernel.cu", len(names), texts, names)

    def fetch(what: str) -> bytes:
        buffer = bytearray(_nvrtc(f"nvrtcGet{what}Size", program))
        _nvrtc(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    try:
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={arch}")]
        _nvrtc("nvrtcCompileProgram", program, len(options), options)
        return fetch(output)
    except CommError as error:
        messages = fetch("ProgramLog").rstrip(b"\0").decode()
        raise CommError(f"{error} for {arch}:\n{messages}\n{source}") from None
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


def cubins(jobs: Sequence[tuple[str, str]], cache_dir: Path, builders: int = 1) -> Iterator[bytes]:
    """For each source and architecture, side by side. `builders` processes share the cores."""
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // builders)) as pool:
        yield from pool.map(lambda job: cubin(job[0], job[1], cache_dir), jobs)


def cubin(source: str, arch: str, cache_dir: Path) -> bytes:
    key = hashlib.sha256(_toolchain_digest() + arch.encode() + source.encode()).hexdigest()
    path = cache_dir / f"{arch}-{key[:40]}.cubin"
    if image := _cached(path):
        return image
    with _one_builder(path):
        if image := _cached(path):
            return image
        start = time.monotonic()
        image = compile_source(source, arch)
        log.debug("compiled %s in %.2f s:\n%s", path.name, time.monotonic() - start, source)
        try:
            publish(path, image + hashlib.sha256(image).digest())
        except OSError as error:
            log.info("the kernel cache is not writable: %s", error)
        return image


def _cached(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[:-_DIGEST_BYTES]).digest() == entry[-_DIGEST_BYTES:]:
            return entry[:-_DIGEST_BYTES]
    return None


@contextlib.contextmanager
def _one_builder(path: Path) -> Iterator[None]:
    """Only saves work: without the lock, several processes publish the same bytes."""
    lock, deadline = path.with_suffix(".lock"), time.monotonic() + _PATIENCE_SECONDS
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(lock.open("w"))
            held.callback(lock.unlink, missing_ok=True)
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.01)
        yield


def publish(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.chmod(partial, 0o644)  # an image's cache is read by another user than its builder
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
