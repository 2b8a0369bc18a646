"""Arithmetic on sizes."""

import math

Shape = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def strides_of(shape: Shape) -> Shape:
    """The strides of a contiguous tensor."""
    if len(shape) == 2:
        return shape[1], 1
    if not shape:
        return ()
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1])


def split_evenly(rows: int, ranks: int) -> Shape:
    """Each rank's rows. The first ranks take those that are left over."""
    return tuple([(rows + ranks - 1 - rank) // ranks for rank in range(ranks)])


def as_matrix(shape: Shape) -> tuple[int, int]:
    """The rows and the columns, with all leading dimensions counted as rows."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1
