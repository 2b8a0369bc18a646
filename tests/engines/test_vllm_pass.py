"""The compiler pass, on graphs that the released vLLM traces."""

import functools
import importlib.util
import itertools
import types

import pytest
import torch
from helpers import rank

import commkit
from commkit.cases.comparisons import require_same_bits
from engines.vllm_on_cpu import coordinator

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
KERNELS = (
    "static_scaled_fp8_quant(Tensor! result, Tensor input, Tensor scale) -> ()",
    "dynamic_per_token_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale, "
    "Tensor? scale_ub) -> ()",
    "per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, "
    "float eps, float fp8_max, bool scale_ue8m0) -> ()",
    "scaled_fp4_quant.out(Tensor input, Tensor input_scale, bool is_sf_swizzled_layout, *, "
    "Tensor(a!) output, Tensor(b!) output_scale) -> ()",
)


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

    def nvfp4(x, scale):
        rows, hidden = x.shape
        return torch.ops.higher_order.auto_functionalized(
            torch.ops._C.scaled_fp4_quant.out,
            input=x,
            input_scale=scale,
            is_sf_swizzled_layout=True,
            output=torch.empty(rows, hidden // 2, dtype=torch.uint8),
            output_scale=torch.empty((rows + 127) // 128 * 128, 1, dtype=torch.int32),
        )[1:]

    static, per_token = commkit.FP8Static(0.5), commkit.FP8PerToken()
    return [
        (lambda x, _: (x,), None),
        (lambda *given: native(True, GroupShape.PER_TENSOR)(*given)[:1], static),
        (native(False, GroupShape.PER_TOKEN), per_token),
        (lambda x, scale: kernel("static_scaled_fp8_quant", x, result=new(x), scale=scale), static),
        (token, per_token),
        (nvfp4, commkit.NVFP4(0.5, commkit.ScaleLayout.SWIZZLED_128x4)),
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
            if got.dtype == torch.int32:
                got = got.flatten().view(expected.dtype)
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
