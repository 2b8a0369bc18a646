"""What each library can be asked to run for a cell of the comparison."""

import itertools
from dataclasses import dataclass

import torch

ROUND_TRIPS = "moe_round_trip", "moe_round_trip_skewed", "moe_round_trip_by_expert"
NORMS = "all_reduce_rmsnorm", "moe_rmsnorm", "moe_finalize_rmsnorm", "sandwich_norm"
DECODING = "merge_attention", "merge_attention_scattered", "sharded_argmax", "sharded_topk"
EARLY = "all_reduce", "all_reduce_rmsnorm", "moe_finalize_rmsnorm", "sandwich_norm", "qk_norm"
DIRECT = "all_reduce", "token_all_gather", "token_reduce_scatter"


@dataclass(frozen=True)
class Cell:
    op: str
    ranks: int
    tokens: int
    hidden: int
    dtype: torch.dtype
    shared_gpu: bool
    through_host: bool = False


@dataclass(frozen=True)
class Variant:
    algorithm: str
    pdl: bool = False
    grid: float = 1.0  # the share of the library's usual blocks
    blocks: int = 0  # NCCL's, if they are set

    def __str__(self) -> str:
        words = [self.algorithm]
        if self.pdl:
            words.append("pdl")
        if self.grid != 1:
            words.append(f"grid x{self.grid}")
        if self.blocks:
            words.append(f"{self.blocks} blocks")
        return " ".join(words)


def _all(algorithms: tuple[str, ...], grids: tuple[float, ...] = (1.0,)) -> list[Variant]:
    return [Variant(*each) for each in itertools.product(algorithms, (False, True), grids)]


def _through_host(library: str, cell: Cell) -> list[Variant]:
    """The other libraries need peer access."""
    if library == "commkit":
        return [Variant("auto", True)]
    if library == "commkit, named":
        return [Variant(f"pinned:{name}", True) for name in ("one_shot", "two_shot", "copies")]
    if library != "nccl" or cell.op not in (*DIRECT, "all_reduce_rmsnorm", "broadcast", "send"):
        return []
    fixed = [Variant("default", blocks=count) for count in (2, 4, 8, 16, 32)]
    if cell.shared_gpu:  # more would not all be resident
        return [variant for variant in fixed if variant.blocks * cell.ranks <= 64]
    return [Variant("default"), *fixed]


def _of_commkit(library: str, op: str) -> list[Variant]:
    if library == "commkit, named":
        return [] if op in (*ROUND_TRIPS, *DECODING) else _by_name(op)
    plain_trips = "moe_round_trip", "moe_round_trip_skewed"
    ops = {
        "commkit": (op,),
        "commkit, early": EARLY,
        "commkit.empty": (*DIRECT, *plain_trips),
        "commkit gather + scatter": plain_trips,
        "commkit gather + torch": (
            "moe_round_trip_by_expert",
            "merge_attention",
            "sharded_argmax",
            "sharded_topk",
        ),
    }
    return [Variant("auto", True)] if op in ops[library] else []


def _by_name(op: str) -> list[Variant]:
    ops = {
        "ipc:one_shot": (op,),
        "ipc:two_shot": ("all_reduce", *NORMS),
        "ipc:staged": ("all_reduce", *NORMS, "all_to_all_single"),
        "triton_rsag": ("all_gather", *DIRECT),
    }
    return [Variant(name, True) for name, served in ops.items() if op in served]


def variants(library: str, cell: Cell) -> list[Variant]:
    if cell.through_host:
        return _through_host(library, cell)
    return (
        _of_commkit(library, cell.op) if library.startswith("commkit") else _of_rival(library, cell)
    )


def _of_rival(library: str, cell: Cell) -> list[Variant]:
    op, norms = cell.op, ("all_reduce", "all_reduce_rmsnorm")
    if library == "flashinfer" and op in ("moe_round_trip", "moe_round_trip_skewed"):
        return _all(("fence", "fence in_place", "sentinel", "sentinel in_place"))
    if library == "sglang" and op == "merge_attention_scattered":
        return _all(("push",), (1.0, 0.75))
    if op in (*ROUND_TRIPS, *DECODING):
        return []
    if library == "sglang push" and op in NORMS and op != "moe_rmsnorm":
        # A row is spread over a cluster in whole warps, of at most 1,024 threads a block.
        clusters = [n for n in range(1, 9) if not cell.hidden % (256 * n)]
        shots = ("1shot",) if op == "sandwich_norm" else ("1shot", "2shot")
        sizes = dict.fromkeys(clusters[:1] + clusters[-1:])
        return _all(tuple(f"{shot} cluster {size}" for shot in shots for size in sizes))
    if library == "nccl window" and op in DIRECT:
        return [Variant("default")]
    if library == "flashinfer" and op in (*norms, "moe_rmsnorm"):
        has_two_shot = cell.tokens > cell.ranks and op in norms
        return _all(("one_shot", "two_shot") if has_two_shot else ("one_shot",))
    if library == "sglang" and op in norms:
        pull = ("1shot_pull", "2shot_pull") if op == "all_reduce" else ()
        return _all(("1shot_push", "2shot_push", *pull), (1.0, 0.75))
    if library == "sglang" and op == "qk_norm":
        return _all(("qk_norm",), (1.0, 0.5))
    if library == "torch" and op == "all_reduce":
        return [Variant("one_shot"), Variant("two_shot")]
    if library == "nccl" and op not in (*NORMS, "qk_norm"):
        return [Variant("default")]
    return []


def starves_on_one_gpu(library: str, variant: Variant, cell: Cell) -> bool:
    """Kernels that need all their blocks resident, which an MPS share does not promise."""
    two_shot = variant.algorithm.startswith(("2shot", "two_shot"))
    if cell.shared_gpu and library == "sglang push":
        cluster = int(variant.algorithm.split()[-1])
        return cluster > 1 and (cell.ranks == 8 or cell.tokens * cluster * cell.ranks > 448)
    if not cell.shared_gpu or library not in ("sglang", "flashinfer"):
        return False
    if two_shot and variant.pdl and cell.ranks == 8:
        return True
    if library == "flashinfer" and variant.pdl and cell.ranks == 8:
        return cell.op in ("all_reduce", "moe_rmsnorm") and cell.tokens > 1
    if library == "sglang" and two_shot and cell.ranks == 4 and variant.grid == 1:
        return True
    if variant == Variant("2shot_push", grid=0.75) and cell.op == "all_reduce":
        return cell.ranks == 8 and cell.tokens >= 300
    one_shot_norm = variant.algorithm == "1shot_push" and cell.op == "all_reduce_rmsnorm"
    return one_shot_norm and cell.tokens > {2: 32, 4: 8}.get(cell.ranks, 1)
