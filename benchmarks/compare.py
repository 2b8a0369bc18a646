"""commkit beside SGLang, FlashInfer, torch symmetric memory and NCCL: same inputs, same timer.

    python benchmarks/compare.py --json results.json

Every variant of a library (algorithm, grid, dependent launch) is checked and then timed, and its
best counts. One that is missing, unsupported, wrong or hangs has no time.
"""

import argparse
import ctypes
import functools
import importlib.metadata
import itertools
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from comparison.experts import ByExpert, RoundTrip
from comparison.libraries import BUILDERS, ROUND_TRIP_BUILDERS
from comparison.variants import DECODING, ROUND_TRIPS, Cell, Variant, starves_on_one_gpu, variants
from report import print_report

import commkit
from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from commkit.cli.timing import CALLS, time_graph
from commkit.cli.world import world_group
from commkit.selection.router import router_of
from commkit.testing import RankError, Ranks

MAIN_OPS = ("all_reduce", "all_reduce_rmsnorm")
OPS = (
    *MAIN_OPS,
    "moe_rmsnorm",
    "moe_finalize_rmsnorm",
    "sandwich_norm",
    *ROUND_TRIPS,
    *DECODING,
    "qk_norm",
    "all_gather",
    "token_all_gather",
    "token_reduce_scatter",
    "all_to_all_single",
    "uneven_all_to_all",
    "broadcast",
    "send",
)
LIBRARIES = list(BUILDERS | ROUND_TRIP_BUILDERS)
VOCABULARY = 128_256
NCCL_AT_ITS_BEST = {"NCCL_GRAPH_MIXING_SUPPORT": "0"}  # or its graphs hold events between calls
FEW_CALLS = 3  # in a graph of calls that take about a millisecond or more
HANG_SECONDS = 8.0
COMPILE_SECONDS = 900.0

_prepared: dict[str, Any] = {}


def shared_gpu_env(ranks: int) -> dict[str, str]:
    """What the rivals need to run with ranks that share a GPU."""
    if torch.cuda.device_count() >= ranks:
        return {}
    env = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
    return env | {"NCCL_MAX_CTAS": "8"} if ranks > 2 else env


def case_of(cell: Cell) -> Case:
    shape, dtype = (cell.tokens, cell.hidden), cell.dtype
    if cell.op == "qk_norm":
        widths = (6144 // cell.ranks, 1024 // cell.ranks)
        return Case(
            "fused_parallel_qknorm", (cell.tokens, 8192 // cell.ranks), dtype, widths=widths
        )
    if cell.op.endswith("norm"):
        moe = {"moe_rmsnorm": commkit.MoeReduce, "moe_finalize_rmsnorm": commkit.MoeFinalize}
        sandwich = cell.op == "sandwich_norm"
        return Case(
            "fused_all_reduce", shape, dtype, moe=moe.get(cell.op), experts=8, sandwich=sandwich
        )
    if cell.op == "merge_attention_scattered":
        return replace(case_of(replace(cell, op="merge_attention")), dim=1)
    if cell.op in DECODING:
        width = VOCABULARY if cell.op.startswith("sharded") else cell.hidden
        return EXAMPLES[cell.op].workload(cell.tokens, width, dtype, cell.ranks)
    if cell.op == "all_gather":
        return Case(cell.op, (cell.tokens, cell.hidden // cell.ranks), dtype)
    if cell.op == "uneven_all_to_all":
        return Case("all_to_all_single", shape, dtype, options={"uneven": 1})
    return Case(cell.op, shape, dtype)


@functools.lru_cache(maxsize=1)
def problem_of(cell: Cell, device: str) -> Problem:
    problem = Problem(case_of(cell), cell.ranks, device)
    problem.in_place = True
    if cell.op.startswith("sharded"):
        problem.params = [start - problem.params[0] for start in problem.params]
    if cell.op == "moe_finalize_rmsnorm":  # SGLang's has no scale
        problem.params = [replace(p, moe=replace(p.moe, routed_scale=1.0)) for p in problem.params]
    return problem


def fresh_problem(cell: Cell, device: str) -> Problem:
    problem = problem_of(cell, device)
    problem.refresh()
    merges = cell.op.startswith("merge_attention")
    if not problem.examples.traits.adds or merges:  # its inputs are any bits
        for x in problem.inputs:
            x.nan_to_num_(0, 0, 0)
    if merges:  # every rank has context
        for lse in problem.params:
            lse.nan_to_num_(neginf=0)
    return problem


def round_trip_of(cell: Cell) -> RoundTrip:
    kind = ByExpert if cell.op.endswith("by_expert") else RoundTrip
    return kind(cell.tokens, cell.hidden, cell.dtype, cell.op.endswith("skewed"))


def prepare(library: str, variant: Variant, cell: Cell) -> str | None:
    """Set-up and compilation, which may take long. Says why if the library is missing."""
    problem: Problem | RoundTrip
    try:
        if cell.op in ROUND_TRIPS:
            problem = round_trip_of(cell)
            _prepared["run"] = ROUND_TRIP_BUILDERS[library](variant, problem)
        else:
            problem = fresh_problem(cell, "cuda")
            _prepared["run"] = BUILDERS[library](variant, cell, problem, dist.get_rank())
    except ImportError as error:
        return f"missing: {error}"
    _prepared["expected"] = problem.expected(dist.get_rank())
    if library.startswith(("commkit", "nccl", "sglang push")):  # these set up in their first call
        _prepared["first"] = _prepared["run"]()
    torch.cuda.synchronize()
    return None


def main_result(result: Any) -> torch.Tensor:
    """The norm of a fusion, the indices of an argmax, and the first result of the others."""
    if isinstance(result, tuple) and len(result) == 3:
        return result[0]
    if isinstance(result, tuple):
        return result[not result[1].is_floating_point()]
    return result.norm if isinstance(result, commkit.FusedOutput) else result


def measure(cell: Cell) -> dict[str, Any]:
    try:
        first = _prepared.pop("first") if "first" in _prepared else _prepared["run"]()
    except NotImplementedError as error:  # torch's symmetric memory has no fp16
        return {"us": None, "note": f"unsupported: {error}"}
    got, expected = (main_result(x).double() for x in (first, _prepared["expected"]))
    # Some rivals round after every addition, so all get one tolerance; commkit's tests are exact.
    wrong = torch.tensor(float(not (got - expected).norm() <= 0.02 * expected.norm()))
    dist.all_reduce(wrong)
    if wrong:
        return {"us": None, "note": "wrong result"}
    takes_long = cell.through_host and cell.tokens >= 512
    timing = time_graph(_prepared["run"], FEW_CALLS if takes_long else CALLS)
    commkit.synchronize()
    return {name: round(us, 3) for name, us in asdict(timing).items()}


def automatic_choice(cell: Cell) -> str:
    if cell.op == "send":
        return "a pair"
    if cell.op in ROUND_TRIPS:
        route = commkit.explain("moe_dispatch", (cell.tokens, cell.hidden), cell.dtype)
        return f"{route.backend}:{route.algorithm}"
    return router_of(world_group()).choose(problem_of(cell, "cuda").call).label


def describe() -> dict[str, str]:
    versions = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    for name in ("flashinfer-python", "sglang", "triton"):
        for installed in importlib.metadata.distributions(name=name):
            versions[name] = installed.version
    nccl = nccl_version()
    return versions | {"commkit": commkit.__version__, "nccl": nccl}


def nccl_version() -> str:
    """Of the library that is loaded; torch reports the one that it was built with."""
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(code := ctypes.c_int()))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def best_of(
    ranks: Ranks, library: str, cell: Cell, hung: set[object], try_all: bool
) -> list[dict[str, Any]]:
    tried = {}
    for variant in variants(library, cell):
        key = (library, variant, cell.op, cell.ranks)
        if key in hung or (not try_all and starves_on_one_gpu(library, variant, cell)):
            why = "failed on fewer tokens" if key in hung else "known to hang on a shared GPU"
            tried[str(variant)] = {"us": None, "note": f"not run: {why}"}
            continue
        try:
            missing = ranks.run(prepare, library, variant, cell, timeout=COMPILE_SECONDS)[0]
            result = {"us": None, "note": missing} if missing else None
            tried[str(variant)] = result or ranks.run(measure, cell, timeout=HANG_SECONDS)[0]
        except RankError as error:
            hung.add(key)
            print(f"{library}, {variant}, {cell}: {error}"[-1200:], flush=True)
            hang = str(error).startswith("ranks ")
            tried[str(variant)] = {"us": None, "note": "hung" if hang else "raised an error"}
    row = {"op": cell.op, "ranks": cell.ranks, "tokens": cell.tokens, "hidden": cell.hidden}
    row |= {"dtype": str(cell.dtype).removeprefix("torch."), "shared_gpu": cell.shared_gpu}
    row["link"] = "host" if cell.through_host else "best"
    if library == "commkit, named":
        return [
            row | {"library": f"commkit {v.split()[0]}"} | result for v, result in tried.items()
        ]
    if not tried:
        return []
    if library == "commkit":
        row["backend"] = ranks.run(automatic_choice, cell)[0]
    best = min(tried, key=lambda name: tried[name]["us"] or float("inf"))
    others = {name: (r["us"] and round(r["us"], 2)) or r["note"] for name, r in tried.items()}
    return [row | {"library": library, "variant": best} | tried[best] | {"variants": others}]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ops", nargs="+", choices=OPS, default=MAIN_OPS)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 128, 512, 2048])
    parser.add_argument("--hidden", nargs="+", type=int, default=[7168])
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument(
        "--try-all", action="store_true", help="also variants that hang on a shared GPU"
    )
    parser.add_argument(
        "--link", choices=("best", "host"), default="best", help="host: as without peer access"
    )
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs a GPU; `commkit bench` runs without one")
    if max(args.tokens) > 2048 or max(args.hidden) > 8192:
        parser.error("the rivals' buffers hold 2048 tokens of 8192")

    rows: list[dict[str, Any]] = []
    hung: set[object] = set()
    for size in args.ranks:
        shared = torch.cuda.device_count() < size
        env, through_host = shared_gpu_env(size) | NCCL_AT_ITS_BEST, args.link == "host"
        if through_host:
            env["NCCL_P2P_DISABLE"] = "1"
            env.pop("NCCL_MAX_CTAS", None)  # each variant has its own
        with Ranks(size, env=env) as ranks:
            versions = ranks.run(describe)[0]
            for op, hidden, tokens in itertools.product(args.ops, args.hidden, args.tokens):
                if op.startswith(("token_", "all_to")) and tokens % size:
                    continue  # NCCL splits evenly
                cell = Cell(
                    op, size, tokens, hidden, getattr(torch, args.dtype), shared, through_host
                )
                for library in args.libraries:
                    found = best_of(ranks, library, cell, hung, args.try_all)
                    rows += [row | {"versions": versions} for row in found]
                if args.json:
                    args.json.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    print_report(rows)


if __name__ == "__main__":
    main()
