"""A kernel: a few constants and the headers that they specialise."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import torch

from commkit.core.call import PACKET_BYTES, KernelPart

WARP = 32
_ELEMENTS = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.uint8: "byte",
    torch.int32: "i32",
    torch.int64: "i64",
}
_UNNAMED = ("none", "load", "store", "unicast")  # parts that a kernel's name takes for granted


def csrc() -> Path:
    """Inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


@cache
def headers() -> dict[str, str]:
    paths = sorted(csrc().rglob("*.cuh"))
    return {path.relative_to(csrc()).as_posix(): path.read_text("utf-8") for path in paths}


@dataclass(frozen=True)
class Tiling:
    """How a row is spread over threads."""

    threads: int
    packets: int
    cluster: int = 1
    blocks_per_sm: int = 1
    tokens: int = 1  # rows that a block holds at once
    streamed: bool = False
    one_row: bool = False

    @cached_property
    def row_packets(self) -> int:
        return self.threads * self.packets * self.cluster


@dataclass(frozen=True)
class Kernel:
    """csrc/core/arguments.cuh says what the constants mean."""

    parts: tuple[KernelPart, ...]  # in order of inclusion, with the file of csrc/kernels last
    dtype: torch.dtype
    ranks: int
    shards: int
    tiling: Tiling
    boxes: int
    staged: bool = False  # it uses the staging pool, and no mailboxes
    ragged: bool = False
    fixed_grid: bool = False  # ranks do not know each other's sizes, so all launch every block
    few_blocks: int = 0  # it launches no more, and each takes the memory of several channels
    paced: bool = False

    @cached_property
    def entry(self) -> str:
        """As a profile shows it, such as commkit_all_reduce_one_shot_rms_norm_fp8_static."""
        kinds = ("kernels", "protocol", "wire", "transport", "source", "epilogue", "quant")
        names = dict(part.path.split("/") for part in self.parts)
        words = [names[kind] for kind in kinds if names.get(kind, "none") not in _UNNAMED]
        return "_".join(["commkit", *words])

    @cached_property
    def is_direct(self) -> bool:
        """Whether it reaches its peers' own tensors."""
        return self.parts[-1].path.endswith("_direct")

    @cached_property
    def row_elements(self) -> int:
        return self.tiling.row_packets * PACKET_BYTES // self.dtype.itemsize

    @property
    def tile_bytes(self) -> int:
        return self.boxes * self.tiling.threads * PACKET_BYTES

    @cached_property
    def constants(self) -> dict[str, int | torch.dtype]:
        return {
            "Element": self.dtype,
            "kRanks": self.ranks,
            "kShards": self.shards,
            "kThreads": self.tiling.threads,
            "kBlocksPerSm": self.tiling.blocks_per_sm,
            "kPackets": self.tiling.packets,
            "kCluster": self.tiling.cluster,
            "kTokens": self.tiling.tokens,
            "kBoxes": self.boxes,
            "kOneRow": self.tiling.one_row,
            "kRagged": self.ragged,
            "kStreamed": self.tiling.streamed,
            "kPaced": self.paced,
            "kBounded": True,
            **{name: value for part in self.parts for name, value in part.constants},
        }

    @cached_property
    def source(self) -> str:
        lines = [f"#define KERNEL_NAME {self.entry}", '#include "core/types.cuh"']
        lines.append("namespace commkit {")
        for name, value in self.constants.items():
            if isinstance(value, torch.dtype):
                lines.append(f"using {name} = {_ELEMENTS[value]};")
            else:
                lines.append(f"constexpr {type(value).__name__} {name} = {str(value).lower()};")
        return "\n".join([*lines, "}", *(f'#include "{part.path}.cuh"' for part in self.parts), ""])
