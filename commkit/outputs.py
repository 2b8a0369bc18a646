"""Several results, of which the caller may have given some as `out`."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from commkit.call import Layout
from commkit.checks import check_tensor
from commkit.dense import allocator, is_dense, require_writable

Given = Mapping[str, Tensor | None]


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


def write_test(
    sizes: Sequence[tuple[str, int]], written: int
) -> Callable[[Sequence[Tensor]], bool]:
    """For dense tensors of these names and bytes: whether a kernel may write the first `written`
    and read the others. An output may be the very input of the same name.
    """
    pairs = [
        (i, j, -size, other_size, name == other)
        for i, (name, size) in enumerate(sizes[:written])
        for j, (other, other_size) in enumerate(sizes[i + 1 :], i + 1)
    ]

    def test(tensors: Sequence[Tensor]) -> bool:
        starts = list(map(Tensor.data_ptr, tensors))
        for i, j, low, high, may_coincide in pairs:
            if low < (distance := starts[i] - starts[j]) < high and (distance or not may_coincide):
                return False
        outputs = tensors[:written]
        return torch.is_inference_mode_enabled() or not any(map(Tensor.is_inference, outputs))

    return test


class Outputs:
    def __init__(self, layouts: Mapping[str, Layout], device: torch.device) -> None:
        self._layouts = layouts
        self._new = [(name, allocator(layout, device)) for name, layout in layouts.items()]

    def new(self) -> dict[str, Tensor]:
        return {name: allocate() for name, allocate in self._new}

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
        for name, allocate in self._new:
            if (x := given.get(name)) is None:
                targets[name] = allocate()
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
            targets[name] = x if fits and not x.requires_grad else allocate()
        return targets
