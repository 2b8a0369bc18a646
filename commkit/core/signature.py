"""What all ranks must agree on about a call, as text."""

from commkit.core.call import NO_QUANTISER, NO_SOURCE, Call, Fusion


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
    shape = shared.pop("shape")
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
