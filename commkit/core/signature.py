"""What all ranks must agree on about a call: as text, and as a hash."""

import zlib
from collections.abc import Hashable
from functools import lru_cache, partial

import torch

from commkit.core.call import NO_QUANTISER, NO_SOURCE, Call, Fusion, Origin

_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
_DTYPE_NUMBERS = {dtype: zlib.crc32(str(dtype).encode()) for dtype in _DTYPES}


def _fusion_text(fusion: Fusion) -> str:
    words = [fusion.epilogue]
    for part in (fusion.source, fusion.quantiser):
        if part not in (NO_SOURCE, NO_QUANTISER):
            words.append(part.path.partition("/")[2])
            words += [f"{name}={value}" for name, value in part.constants]
    if fusion.sharded:
        words.append("sharded")
    if fusion.keep_reduced:
        words.append("keep_reduced")
    return " ".join(words)


def signature(call: Call, function: str = "") -> str:
    """Such as `all_reduce([4, 7168], torch.bfloat16, op=MAX)`."""
    shared = call.shared._asdict()
    shape = shared.pop("shape") or (
        (call.rows, call.columns) if call.numel != 1 and not call.has_splits else ()
    )
    if shared["wire"] != "int8":
        del shared["wire"]
    details = {
        "op": None if call.reduce_op == "SUM" else call.reduce_op,
        "counts": None if call.is_even else list(call.counts),
        "widths": call.widths,
        "fusion": call.fusion and _fusion_text(call.fusion),
        "splits": call.has_splits,
        **shared,
    }
    shown = "".join(f", {name}={value}" for name, value in details.items() if value)
    return f"{function or call.op}({list(shape)}, {call.dtype}{shown})"


@lru_cache(1024)
def _kind_number(reduce_op: str, fusion: Fusion | None, packed: Hashable) -> int:
    text = reduce_op, fusion and _fusion_text(fusion), packed
    return zlib.crc32(repr(text).encode())


def _digest(call: Call) -> int:
    """A hash of numbers alone, since those of strings differ between processes.

    An op that may cut its data as it likes takes any shapes with the same elements for each rank.
    """
    shared, traits = call.shared, call.traits
    sizes = (
        (call.rows, call.columns, *call.counts)
        if traits.needs_rows
        else (call.numel, *call.sizes())
    )
    kind = (
        traits.id,
        _DTYPE_NUMBERS[call.dtype],
        _kind_number(call.reduce_op, call.fusion, shared.packed),
    )
    forms = call.stripe, call.widths, call.wide_weights, call.has_splits, shared.wire == "int8"
    numbers = shared.root, shared.num_experts, shared.eps, shared.eps_2, shared.weight_bias
    return hash((kind, sizes, forms, numbers)) % (1 << 64)


def origin_for(call: Call, op: str, function: str) -> Origin:
    shown = call
    if call.own.vocab_width:  # which ranks may differ in, and so is no part of a signature
        shown = call._replace(shared=call.shared._replace(shape=(call.rows, call.own.vocab_width)))
    return Origin(op, function, _digest(call), partial(signature, shown, function))


def origin_of(call: Call) -> Origin:
    """The caller's call that this one is a part of. One of commkit's own stands for itself."""
    return call.origin or origin_for(call, call.op, call.op)
