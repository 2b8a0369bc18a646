"""Every kernel compiles for every target, and the cache survives what happens to caches."""

import ctypes
import itertools
import multiprocessing
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import call_of, fused_cases

from commkit import FP8PerToken, FusionOp, FusionParams, UnsupportedError
from commkit.api.lifetime import largest_calls
from commkit.cases.case import Case
from commkit.cases.problem import Problem
from commkit.core.call import NO_SOURCE, Call, Fusion, KernelPart, Own
from commkit.core.size_classes import size_class, size_classes_up_to
from commkit.fusions.epilogues import QUANTISE
from commkit.kernels import compiler, plans, specs
from commkit.kernels.arguments import structure_of
from commkit.kernels.kernel import csrc
from commkit.kernels.specs import pinned, protocols_of
from commkit.kernels.tilings import Hardware

SUM = call_of("all_reduce", (4096,), torch.bfloat16, 4)


def target(capability, multicast=False, ranks=4):
    return plans.Target(ranks, Hardware(132, capability), 120 << 20, multicast)


def all_calls():
    calls = largest_calls(3, 1000, torch.float16, 4, [])
    return calls + [Problem(case, 4, "meta").call for case in fused_cases(4)]


def every_kernel(capability):
    unicast, multicast = target(capability), target(capability, True)
    local, found = plans.Target(1, unicast.hardware), []
    for call in all_calls():
        protocols = () if call.op.startswith("fused") else protocols_of(call)
        if call.op in specs.SPECS and call.widths != (50, 21) and call.op != "all_reduce_int8":
            found += [specs.plan(call, name, unicast) for name in {"one_shot", *protocols}]
    qk = call_of("fused_parallel_qknorm", (3, 21, 7), torch.float32, 4)
    found += [specs.plan(qk, name, local) for name in ("measure", "apply")]
    quantiser = Fusion(NO_SOURCE, QUANTISE.name, KernelPart("quant/fp8_static"))
    found.append(specs.plan(SUM.part("fused_all_reduce", fusion=quantiser), "none", local))
    topk = call_of("sharded_topk", (3, 1000), torch.bfloat16, 4)
    found += [specs.plan(topk, step, local) for step in specs.STEPS]
    large = call_of("all_reduce", (512, 4096), torch.bfloat16, 4)
    ops = "token_all_gather", "token_reduce_scatter"
    for call in (SUM, large, *(call_of(op, (8, 64), torch.bfloat16, 4) for op in ops)):
        found += pinned.all_plans(size_class(call), unicast)
    coded = Problem(Case("fused_all_reduce", (9, 1000), wire="int8"), 4, "meta").call
    found += [specs.plan(coded, "two_shot", unicast), *pinned.all_plans(coded, unicast)]
    if capability in (90, 100):
        found += [specs.plan(SUM, algorithm, multicast) for algorithm in ("one_shot", "in_switch")]
    if capability == 120:
        paced = unicast._replace(paced=True)
        calls = largest_calls(3, 1000, SUM.dtype, 4, [])
        found += [specs.plan(call, "two_shot", paced) for call in calls if call.op in specs.SPECS]
    return {plan.kernel.source for plan in found}


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_every_kernel_compiles(capability):
    arch = compiler.arch_of(capability)
    with ThreadPoolExecutor(2) as pool:
        images = pool.map(lambda s: compiler.compile_source(s, arch), every_kernel(capability))
        assert all(image.startswith(b"\x7fELF") for image in images)


def test_that_covers_every_header():
    reached, texts = set(), list(every_kernel(90))
    while texts:
        for name in set(re.findall(r'#include "(.+)"', texts.pop())) - reached:
            reached.add(name)
            texts.append((csrc() / name).read_text())
    assert reached == {path.relative_to(csrc()).as_posix() for path in csrc().rglob("*.cuh")}


@pytest.mark.parametrize(("ranks", "hidden"), [(8, 7168), (4, 1028), (3, 512)])
def test_the_listed_size_classes_hold_every_call(ranks, hidden):
    most, draw = 1200, random.Random(0)
    fusions = [
        FusionParams(FusionOp.RESIDUAL_RMS_NORM),
        FusionParams(FusionOp.RS_RESIDUAL_RMS_NORM),
    ]
    largest = largest_calls(most, hidden, SUM.dtype, ranks, fusions)
    listed = {each for call in largest for each in size_classes_up_to(call)}
    assert all(size_class(call) == call for call in listed)
    for tokens in [*range(1, 140), *draw.sample(range(140, most), 100), most]:
        calls = largest_calls(tokens, hidden, SUM.dtype, ranks, fusions)
        cuts = sorted(draw.choice([0, tokens, draw.randint(0, tokens)]) for _ in range(ranks - 1))
        counts = tuple(b - a for a, b in itertools.pairwise([0, *cuts, tokens]))
        for op, rows in (("token_all_gather", counts[0]), ("token_reduce_scatter", tokens)):
            calls.append(call_of(op, (rows, hidden), SUM.dtype, ranks, counts=counts))
        assert {size_class(call) for call in calls} <= listed


@pytest.mark.parametrize(
    ("setting", "asked", "early"), [(0, None, 0), (1, None, 1), (0, True, 1), (1, False, 0)]
)
def test_a_call_may_choose_its_own_signal(setting, asked, early):
    where = plans.Target(4, Hardware(132, 90, signals_early=setting), 120 << 20)
    plan = specs.plan(call := SUM._replace(own=Own(early_signal=asked)), "one_shot", where)
    plan.set_sizes(args := plan.arguments(plans.WindowView(0, (0,) * 4)), call)
    assert args.signals_early == early


@pytest.mark.parametrize("ranks", [2, 72])
def test_a_tuple_gets_a_kernel_only_if_its_arguments_fit(ranks):
    def plan(widths, rows=1):
        call = Call("token_all_gather_tuple", torch.uint8, ranks, rows * ranks, sum(widths))
        call = call._replace(counts=(rows,) * ranks, widths=widths)
        return specs.plan(call, "one_shot", target(90, ranks=ranks))

    assert ctypes.sizeof(structure_of(plan((16,) * (120 - ranks)).kernel)) <= 4096
    with pytest.raises(UnsupportedError, match="too many for one launch"):
        plan((16,) * (121 - ranks))
    for widths, rows in (((1 << 32,), 1), ((1,), 1 << 31)):
        with pytest.raises(UnsupportedError, match="32 bits"):
            plan(widths, rows)


def test_a_kernels_name_says_what_it_does():
    params = FusionParams(FusionOp.RESIDUAL_RMS_NORM, quant=FP8PerToken())
    norm = call_of("fused_all_reduce", (4, 4096), torch.bfloat16, 4, params=params)
    kernels = [
        specs.plan(*each, target(90)).kernel for each in ((SUM, "staged"), (norm, "two_shot"))
    ]
    assert [kernel.entry for kernel in kernels] == [
        "commkit_all_reduce_staged",
        "commkit_all_reduce_two_shot_rms_norm_fp8_per_token",
    ]


def ptx_of(call, algorithm, where):
    source = specs.plan(call, algorithm, where).kernel.source
    return compiler.compile_source(source, compiler.arch_of(where.hardware.capability), "PTX")


@pytest.mark.parametrize("capability", [90, 100])
def test_multicast_kernels_use_multimem(capability):
    norm = next(call for call in all_calls() if call.fusion)
    assert b"multimem" not in ptx_of(norm, "one_shot", target(capability))
    assert b"multimem.st" in ptx_of(norm, "one_shot", target(capability, True))
    assert b"multimem.ld_reduce" in ptx_of(SUM, "in_switch", target(capability, True, 72))


@pytest.mark.parametrize(("capability", "formats"), [(80, 0), (89, 1), (100, 2), (120, 2)])
def test_hardware_conversions_where_the_target_has_them(capability, formats):
    call = next(c for c in all_calls() if c.fusion and c.fusion.quantiser.path == "quant/nvfp4")
    ptx = ptx_of(call, "one_shot", target(capability))
    assert (b"e4m3x2" in ptx) + (b"e2m1x2" in ptx) == formats


def build(folder):
    return compiler.cubin(specs.plan(SUM, "one_shot", target(90)).kernel.source, "sm_90", folder)


def test_eight_builders_share_an_empty_cache(tmp_path):
    (tmp_path / "left-by-a-killed-builder.partial").write_bytes(b"\x7fELF")
    with multiprocessing.get_context("forkserver").Pool(8) as pool:
        assert set(pool.map(build, [tmp_path] * 8)) == {build(tmp_path)}
    assert len(list(tmp_path.iterdir())) == 2


def test_a_truncated_entry_is_built_again(tmp_path, monkeypatch):
    image = build(tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:1000])
    assert build(tmp_path) == image
    monkeypatch.delattr(compiler, "compile_source")
    assert build(tmp_path) == image


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert build(tmp_path / "file" / "cache").startswith(b"\x7fELF")
