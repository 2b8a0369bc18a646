"""Several results, of which the caller may have given some as `out`."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from commkit.call import Layout
from commkit.checks import check_tensor
from commkit.dense import allocate_on, is_dense, require_writable

Given = Mapping[str, Tensor | None]
_nbytes = operator.attrgetter("nbytes")


def check_given(given: Given, results: Mapping[str, Layout | Tensor], device: torch.device) -> None:
    for name, x in given.items():
        if x is None:
            continue
        if name not in results:
            raise ValueError(f"out.{name} is given, but this call makes only {', '.join(results)}")
        like = results[name]
        check_tensor(f"out.{name}", x, shape=tuple(like.shape), dtypes=(like.dtype,), device=device)


def filled(given: Given, results: dict[str, Tensor]) -> dict[str, Tensor]:
    """The results, of which those that were given are now the caller's own tensors."""
    for name, x in given.items():
        if x is not None and x is not results[name]:
            (x.detach() if x.requires_grad else x).copy_(results[name])
            results[name] = x
    return results


def write_test(names: Sequence[str], written: int) -> Callable[[Sequence[Tensor]], bool]:
    """For dense tensors of these names: whether a kernel may write the first `written` and read
    the others. An output may be the very input of the same name.
    """
    pairs = [(i, j, names[i] == names[j]) for i in range(written) for j in range(i + 1, len(names))]

    def test(tensors: Sequence[Tensor]) -> bool:
        starts, sizes = [*map(Tensor.data_ptr, tensors)], [*map(_nbytes, tensors)]
        for i, j, may_coincide in pairs:
            distance = starts[i] - starts[j]
            if -sizes[i] < distance < sizes[j] and (distance or not may_coincide):
                return False
        outputs = tensors[:written]
        return torch.is_inference_mode_enabled() or not any(map(Tensor.is_inference, outputs))

    return test


def rows_allocator(
    layouts: Mapping[str, Layout], device: torch.device
) -> Callable[[int], list[Tensor]]:
    """For results like these, none column-major, with any number of rows."""
    allocate = allocate_on(device)
    parts = [(each.shape[1:], each.strides, each.dtype) for each in layouts.values()]
    return lambda rows: [allocate((rows, *row), strides, dtype) for row, strides, dtype in parts]


class Outputs:
    def __init__(self, layouts: Mapping[str, Layout], device: torch.device) -> None:
        self._layouts, self._allocate = layouts, allocate_on(device)
        # Allocation is much of a small call's time, so all else is done ahead of it.
        self._new = [(name, (x.shape, x.strides, x.dtype)) for name, x in layouts.items()]

    def targets(
        self, given: Given, inputs: Iterable[Tensor], in_place: Given | None = None
    ) -> dict[str, Tensor]:
        """What a runner may write to; `filled` completes them. `inputs` are dense.

        An output may be the very input that `in_place` has under its name. Any other overlap with
        an input costs a copy, as do other strides.
        """
        read = [(x, start := x.data_ptr(), start + x.nbytes) for x in inputs]
        targets: dict[str, Tensor] = {}
        written: list[tuple[str, int, int]] = []
        for name, form in self._new:
            if (x := given.get(name)) is None:
                targets[name] = self._allocate(*form)
                continue
            require_writable(name if name == "out" else f"out.{name}", x)
            layout = self._layouts[name]
            fits = x.stride() == layout.strides if layout.column_major else is_dense(x)
            if fits and x.numel():
                start = x.data_ptr()
                end = start + (
                    x.shape[1] * x.stride(1) * x.itemsize if layout.column_major else x.nbytes
                )
                for other, low, high in written:
                    if low < end and start < high:
                        raise ValueError(f"out.{name} and out.{other} overlap")
                written.append((name, start, end))
                twin = in_place and in_place.get(name)
                for source, low, high in read:
                    if low < end and start < high and not (source is twin and low == start):
                        fits = False
            targets[name] = x if fits and not x.requires_grad else self._allocate(*form)
        return targets
