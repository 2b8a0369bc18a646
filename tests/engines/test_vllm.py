"""The plug-in inside the released vLLM, on CPU tensors. `make test-engines` installs it."""

import functools
import importlib.util
import itertools
import os
import sys
import types
from unittest import mock

import pytest
import torch
from helpers import rank

import commkit
from commkit.cases.comparisons import require_same_bits
from commkit.core.config import log
from commkit.group.membership import live_groups
from commkit.testing import Ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
ENV = {"COMMKIT_VLLM": "1", "VLLM_DISABLE_PYNCCL": "1"}
KERNELS = (
    "static_scaled_fp8_quant(Tensor! result, Tensor input, Tensor scale) -> ()",
    "dynamic_per_token_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale, "
    "Tensor? scale_ub) -> ()",
    "per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, "
    "float eps, float fp8_max, bool scale_ue8m0) -> ()",
)


def chosen_platform():
    # vLLM's compiled kernels need a driver to load, and nothing here calls them.
    sys.modules["vllm._C_stable_libtorch"] = types.ModuleType("kernels")
    # Without a driver, vLLM's CUDA platform cannot ask for the GPU's architecture.
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    from vllm.platforms import resolve_current_platform_cls_qualname

    return resolve_current_platform_cls_qualname()


def test_it_is_inert_by_default():
    with Ranks(1, device="cpu") as ranks:
        assert "commkit" not in ranks.run(chosen_platform)[0]


def coordinator(name, **options):
    from vllm.distributed import parallel_state
    from vllm.platforms import current_platform

    # Without a GPU, the coordinator must pick the CPU.
    with mock.patch.object(type(current_platform), "is_cuda_alike", lambda _: False):
        group = parallel_state.GroupCoordinator(
            [[0, 1]], rank(), "gloo", True, group_name=name, **options
        )
    group.use_custom_op_call = False  # vLLM registers those ops for CUDA tensors only
    return group


def through_the_group_coordinator(name):
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

    before, group = dict(os.environ), coordinator(name)
    ours, (live,) = group.device_communicator, live_groups(group.cpu_group)
    assert isinstance(ours, CudaCommunicator) and ours.ca_comm is ours.symm_mem_comm is None
    assert not {name for name in os.environ.keys() - before if "COMMKIT" in name}

    x = torch.arange(8.0).view(4, 2) + 10 * rank()
    total = 2 * torch.arange(8.0).view(4, 2) + 10
    assert torch.equal(group.all_reduce(x), total)
    assert group.all_gather(x, -1)[0].tolist() == [0, 1, 10, 11]
    assert torch.equal(group.reduce_scatter(x, -1), total[:, rank(), None])
    rows = group.reduce_scatterv(x, 0, [3, 1])
    assert torch.equal(
        group.reduce_scatterv_into_output(x, torch.empty_like(rows), 0, [3, 1]), rows
    )
    assert torch.equal(group.all_gatherv([rows, rows.int()], 0, [3, 1])[1], total.int())
    assert torch.equal(ours.custom_all_gather(ours.custom_reduce_scatter(x)), total)
    ours.suspend()
    assert live.suspended
    ours.resume()
    assert torch.equal(group.all_reduce(x), total)
    group.destroy()
    assert not live_groups()
    return live.config.abort_on_timeout, live.config.deterministic


@pytest.fixture(scope="module")
def engine():
    with Ranks(2, device="cpu", env=ENV) as ranks:
        assert ranks.run(chosen_platform)[0].endswith("CommkitPlatform")
        yield ranks


@pytest.mark.parametrize("name", ["tp", "dp"])
def test_collectives_go_through_commkit(engine, name):
    assert engine.run(through_the_group_coordinator, name) == [(True, False)] * 2


def test_the_users_and_the_engines_settings_count():
    env = ENV | {"COMMKIT_ON_TIMEOUT": "raise", "VLLM_BATCH_INVARIANT": "1"}
    with Ranks(2, device="cpu", env=env) as ranks:
        ranks.run(chosen_platform)
        assert ranks.run(through_the_group_coordinator, "tp") == [(False, True)] * 2


def with_a_moved_hook():
    chosen_platform()
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
    from vllm.platforms import current_platform

    CudaCommunicator.all_gatherv = lambda self, tensors: None
    with mock.patch.object(log, "warning") as warning:
        names = (
            current_platform.get_device_communicator_cls(),
            current_platform.get_pass_manager_cls(),
        )
    return names, warning.call_args.args[0] % warning.call_args.args[1:]


def test_vllm_goes_on_alone_where_its_hooks_have_moved():
    with Ranks(1, device="cpu", env=ENV) as ranks:
        ((names, warning),) = ranks.run(with_a_moved_hook)
    assert all(name.startswith("vllm.") for name in names)
    assert "all_gatherv now takes" in warning and warning.endswith("it supports vLLM 0.35")


def cache_keys():
    from vllm.platforms import current_platform

    def key(**variables):
        passes = types.SimpleNamespace(pass_config=types.SimpleNamespace(fuse_allreduce_rms=None))
        config = types.SimpleNamespace(compilation_config=passes, additional_config={"theirs": 1})
        with mock.patch.dict(os.environ, variables):
            current_platform.apply_config_platform_defaults(config)
        assert passes.pass_config.fuse_allreduce_rms is False and config.additional_config["theirs"]
        return config.additional_config["commkit"]

    keys = [key(), key(), key(COMMKIT_DETERMINISTIC="1")]
    with mock.patch("commkit.integrations.vllm.platform.__version__", "9"):
        return len({*keys, key()})


def test_the_compile_caches_key_follows_version_and_settings(engine):
    assert engine.run(cache_keys) == [3, 3]


def eager_helpers():
    group = coordinator("tp")
    from vllm.model_executor.layers.fused_allreduce_gemma_rms_norm import (
        fused_allreduce_gemma_rms_norm,
    )
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    x, norm = (
        torch.ones(2, 8),
        types.SimpleNamespace(weight=torch.full((8,), 3.0), variance_epsilon=0),
    )
    results = (
        fused_allreduce_rms_norm(x, None, norm),
        fused_allreduce_gemma_rms_norm(x, 2 * x, norm),
    )
    group.destroy()
    return [[tensor[0, 0].item() for tensor in result] for result in results]


def test_eager_models_get_the_fusion(engine):
    assert engine.run(eager_helpers)[0] == [[3, 2], [4, 4]]


def kimis_latent_norm():
    from vllm import _custom_ops

    from commkit.integrations.vllm import communicator

    for name in dir(_custom_ops):  # the model's modules ask the compiled kernels what they support
        if name.startswith("cutlass") and "support" in name:
            setattr(_custom_ops, name, lambda *_: False)
    # The package's own code imports attention kernels, which need a driver.
    package = importlib.util.find_spec("vllm.models.kimi_k3")
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    model = mock.Mock(architecture="KimiK3ForConditionalGeneration", dtype=torch.float32)
    model.get_hidden_size.return_value = model.get_vocab_size.return_value = 8
    config = mock.Mock(model_config=model, **{"scheduler_config.max_num_batched_tokens": 2})
    with mock.patch.object(communicator, "get_current_vllm_config_or_none", lambda: config):
        group = coordinator("tp")
    from vllm.models.kimi_k3.nvidia.latent_moe_runner import LatentMoERunner

    norm = types.SimpleNamespace(weight=torch.full((2,), 5.0), variance_epsilon=0)
    runner, x = mock.Mock(**{"moe_config.tp_size": 2}), torch.tensor([[1.0, 7.0]]) * rank()
    result = LatentMoERunner.allreduce_norm_latent_out(runner, x, norm)
    group.destroy()
    return result.tolist()


def test_kimis_latent_moe_gets_the_fusion(engine):
    assert engine.run(kimis_latent_norm) == [[[1, 7]]] * 2


def quantisers():
    """As vLLM traces them: its torch form, or its kernel's schema, which needs no driver."""
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    def native(static, shape):
        layer = types.SimpleNamespace(
            is_group_quant=False, static=static, group_shape=shape, num_token_padding=None
        )
        return lambda x, scale: QuantFP8.forward_native(layer, x, scale if static else None)

    def kernel(name, x, **given):
        op = getattr(torch.ops._C, name).default
        return torch.ops.higher_order.auto_functionalized(op, input=x, **given)[1:]

    def new(x):
        return torch.empty(x.shape, dtype=torch.float8_e4m3fn)

    def group(strides):
        return lambda x, _: kernel(
            "per_token_group_fp8_quant",
            x,
            output_q=new(x),
            output_s=torch.empty_strided((x.shape[0], 2), strides(x.shape[0])),
            group_size=32,
            eps=1e-10,
            fp8_max=448.0,
            scale_ue8m0=False,
        )

    def token(x, _):
        scale = torch.empty(x.shape[0], 1)
        return kernel(
            "dynamic_per_token_scaled_fp8_quant", x, result=new(x), scale=scale, scale_ub=None
        )

    static, per_token = commkit.FP8Static(0.5), commkit.FP8PerToken()
    return [
        (lambda x, _: (x,), None),
        (lambda *given: native(True, GroupShape.PER_TENSOR)(*given)[:1], static),
        (native(False, GroupShape.PER_TOKEN), per_token),
        (lambda x, scale: kernel("static_scaled_fp8_quant", x, result=new(x), scale=scale), static),
        (token, per_token),
        *(
            (group(s), commkit.FP8PerGroup(32))
            for s in (lambda n: (2, 1), lambda n: (1, n), lambda n: (1, (n + 3) // 4 * 4))
        ),
    ]


def traced_layers():
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    group, library = coordinator("tp"), torch.library.Library("_C", "FRAGMENT")
    from commkit.integrations.vllm.rewrite import fuse_all

    for schema in KERNELS:
        library.define(schema)
        library.impl(schema.split("(")[0], lambda *_, **__: None, "CompositeExplicitAutograd")
    torch.manual_seed(0)
    xs, residual, weight = torch.randn(2, 5, 64).bfloat16(), *torch.randn(6, 64).bfloat16().split(5)
    ir, operands = torch.ops.vllm_ir, (xs[rank()], residual, weight[0], torch.tensor([0.5]))
    for (quantise, quant), bias, adds in itertools.product(quantisers(), (0, 1), (False, True)):

        def layer(quantise, bias, adds, x, residual, weight, scale):
            total = torch.ops.vllm.all_reduce(x, group_name=group.unique_name).view(-1, 64)
            weight = weight.float() + 1.0 if bias else weight
            if not adds:
                return total, *quantise(ir.rms_norm(total, weight, 1e-5), scale)
            norm, residual = ir.fused_add_rms_norm(total, residual, weight, 1e-5)
            return residual, *quantise(norm, scale)

        traced = make_fx(
            functools.partial(layer, quantise, bias, adds),
            select_decomp_table(),
            tracing_mode="symbolic",
        )(*operands)
        strides = [node.meta["val"].stride() for node in traced.graph.output_node().args[0]]
        assert fuse_all(traced.graph) == 1
        traced.recompile()
        targets = {
            str(n.target)
            for n in traced.graph.nodes
            if n.op == "call_function" and "getitem" not in n.name
        }
        assert targets - {"aten.view.default", "aten.sym_size.int"} == {
            "commkit.vllm_norm.default"
        }, traced.code
        assert str(strides) == str(
            [node.meta["val"].stride() for node in traced.graph.output_node().args[0]]
        )

        fields = {"norm_weight": weight[0], "eps": 1e-5, "weight_bias": bias, "quant": quant}
        params = commkit.FusionParams(1, residual=residual if adds else None, **fields)
        out = commkit.reference.fused_all_reduce(xs, [params] * 2)[0]
        wanted = [out.residual, out.quant, out.scale] if quant else [out.residual, out.norm]
        for got, expected in zip(traced(*operands), wanted, strict=False):
            require_same_bits(f"{quant}", got, expected)

    def with_the_sum(x, residual, weight, _):
        total = torch.ops.vllm.all_reduce(x, group_name=group.unique_name)
        return total + residual, ir.fused_add_rms_norm(total, residual, weight, 1e-5)[0]

    traced = make_fx(with_the_sum, tracing_mode="symbolic")(*operands)
    assert fuse_all(traced.graph) == 1 and "'norm reduced'" in traced.graph.python_code("self").src

    def sandwich(inner_eps, x, residual, weight, _):
        total = torch.ops.vllm.all_reduce(x, group_name=group.unique_name)
        inner = ir.rms_norm(total, weight.float() + 1.0, inner_eps)
        return ir.fused_add_rms_norm(inner, residual, weight.float() + 1.0, 1e-5)

    for inner_eps in (1e-3, 1e-5):  # the fusion has one eps
        layer = functools.partial(sandwich, inner_eps)
        traced = make_fx(layer, select_decomp_table(), tracing_mode="symbolic")(*operands)
        assert fuse_all(traced.graph) == 1
        traced.recompile()
        assert ("rms_norm" in traced.code) == (inner_eps != 1e-5)
    weights = {"norm_weight": weight[0], "inner_norm_weight": weight[0], "weight_bias": 1}
    params = commkit.FusionParams(1, residual=residual, eps=1e-5, **weights)
    out = commkit.reference.fused_all_reduce(xs, [params] * 2)[0]
    for got, expected in zip(traced(*operands), (out.norm, out.residual), strict=True):
        require_same_bits("the sandwich", got, expected)
    group.destroy()


def test_the_pass_fuses_each_form_and_keeps_its_results(engine):
    engine.run(traced_layers)
