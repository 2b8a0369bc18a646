"""Fill the kernel cache without a GPU, for a container image."""

import argparse
import itertools
import os
import re

from tqdm import tqdm

from commkit.api.lifetime import largest_calls
from commkit.backends.ipc import IpcBackend
from commkit.backends.mnnvl import MAX_RANKS, MnnvlBackend
from commkit.backends.self_test import known_call
from commkit.backends.windowed import MAX_RANKS_ON_HOST, WindowedBackend
from commkit.cli import options
from commkit.core.call import Call
from commkit.core.config import read_config
from commkit.core.size_classes import size_classes_up_to
from commkit.errors import CommError
from commkit.fusions.params import FusionOp, FusionParams
from commkit.kernels import compiler, plans
from commkit.kernels.specs import pinned

_USUAL_SMS = {80: 108, 86: 84, 89: 142, 90: 132, 100: 148, 103: 148, 120: 188}
_LINKS = "nvlink", "pcie", "shared"  # NVSwitch has the kernels of the first


def _capability(text: str) -> int:
    found = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", text.strip().lower())
    if not found or int("".join(found.groups())) < compiler.MIN_CAPABILITY:
        raise argparse.ArgumentTypeError(
            f"expected 80 or later, as in 90, 10.0 or sm_100a, not {text!r}"
        )
    return int("".join(found.groups()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch", nargs="+", type=_capability, required=True, help="such as 90 or 100"
    )
    options.add_numbers(parser, "--ranks", [8], "group sizes (default: 8)")
    options.add_numbers(parser, "--hidden", [4096, 7168], "for the fused norm (default: 4096 7168)")
    options.add_dtype(parser)
    parser.add_argument(
        "--tokens", type=options.positive, default=16384, help="at most (default: 16384)"
    )
    parser.add_argument(
        "--sms", type=options.positive, help="default: the architecture's largest GPU"
    )


def sources_for(calls: list[Call], target: plans.Target) -> set[str]:
    """Of every algorithm, since the host's links and its tuning decide among them."""
    providers: list[WindowedBackend] = []
    if target.ranks <= MAX_RANKS_ON_HOST:
        providers.append(IpcBackend())
    may_multicast = target.hardware.capability // 10 in (9, 10)  # the generations with NVSwitch
    if may_multicast and not target.paced:
        providers.append(MnnvlBackend())
    classes = {each for call in calls for each in size_classes_up_to(call)}
    found = [p.plan(call, a, target) for p in providers for a in p.algorithms for call in classes]
    if target.ranks <= MAX_RANKS_ON_HOST:
        found += [plan for call in classes for plan in pinned.all_plans(call, target)]
    return {plan.kernel.source for plan in found if isinstance(plan, plans.Plan)}


def run(args: argparse.Namespace) -> int:
    config, jobs = read_config(), []
    if reason := compiler.why_no_compiler():
        raise CommError(reason)
    if max(args.ranks) > MAX_RANKS:
        raise ValueError(f"--ranks takes up to {MAX_RANKS}, not {max(args.ranks)}")
    config.cache_dir.mkdir(parents=True, exist_ok=True)
    if not os.access(config.cache_dir, os.W_OK):
        raise CommError(f"cannot write to {config.cache_dir}; set COMMKIT_CACHE_DIR")
    for capability, ranks in itertools.product(args.arch, args.ranks):
        sms = args.sms or _USUAL_SMS.get(capability, 132)
        calls, norm = [known_call(ranks)], FusionParams(FusionOp.RESIDUAL_RMS_NORM)
        for hidden in args.hidden:
            calls += largest_calls(args.tokens, hidden, options.DTYPES[args.dtype], ranks, [norm])
        targets = [plans.Target.of(config, ranks, sms, capability, link) for link in _LINKS]
        sources = {source for target in targets for source in sources_for(calls, target)}
        jobs += [(source, compiler.arch_of(capability)) for source in sources]
    built = compiler.cubins(jobs, config.cache_dir)
    count = sum(1 for _ in tqdm(built, "compiling", len(jobs), leave=False))
    print(f"{count} kernels are in {config.cache_dir}")
    return 0
