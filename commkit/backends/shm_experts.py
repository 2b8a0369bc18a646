"""The dispatch and the combine of csrc/shm/experts.h, whose structs give the order of the words."""

from torch import Tensor

from commkit.backends.shm_memory import SLOT_BYTES, Kind, SharedMemory
from commkit.core.call import FLOATS, Call, Runner
from commkit.core.packing import row_bytes

_LINE_BYTES = 64  # to which a record and a rank's part of a slot are rounded


def why_no_dispatch(call: Call) -> str | None:
    if call.fusion:
        return "its dispatch has no quantiser"
    record = (call.columns + call.widths[0]) * call.dtype.itemsize + _LINE_BYTES
    return "a token does not fit a slot" if record > SLOT_BYTES else None


def why_no_combine(call: Call) -> str | None:
    if call.dtype not in FLOATS:
        return f"its combine takes bf16, fp16 and fp32, not {call.dtype}"
    part = SLOT_BYTES // call.ranks // _LINE_BYTES * _LINE_BYTES
    return "a row does not fit a slot" if call.columns * call.dtype.itemsize > part else None


def _field(given: Tensor | None, delivered: Tensor | None) -> tuple[int, int, int]:
    if given is None or delivered is None:
        return 0, 0, 0
    return given.data_ptr(), delivered.data_ptr(), row_bytes(given)


def _routes(received: Tensor, sent: Tensor) -> tuple[int, int, int, int]:
    return received.data_ptr(), sent.data_ptr(), sent.shape[0], received.shape[0]


def dispatch(memory: SharedMemory, call: Call, rank: int) -> Runner:
    core = memory.bind(call, Kind.DISPATCH, [])

    def run(
        ids: Tensor,
        weights: Tensor | None,
        scale: Tensor | None,
        x: Tensor,
        ids_out: Tensor,
        weights_out: Tensor | None,
        scale_out: Tensor | None,
        rows_out: Tensor,
        received: Tensor,
        sent: Tensor,
    ) -> None:
        core(
            ids.data_ptr(),
            ids_out.data_ptr(),
            ids.itemsize,
            ids.shape[1],
            call.shared.num_experts,
            *_field(weights, weights_out),
            *_field(scale, scale_out),
            *_field(x, rows_out),
            *_routes(received, sent),
        )

    return run


def combine(memory: SharedMemory, call: Call, rank: int) -> Runner:
    core = memory.bind(call, Kind.COMBINE, [call.columns * call.dtype.itemsize])

    def run(x: Tensor, received: Tensor, sent: Tensor, out: Tensor) -> None:
        core(x.data_ptr(), out.data_ptr(), *_routes(received, sent))

    return run
