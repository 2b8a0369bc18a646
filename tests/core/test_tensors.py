"""Whether two tensors share memory, against a count of their bytes."""

import itertools
import operator

import torch
from hypothesis import given
from hypothesis import strategies as st

from commkit.core.tensors import overlap

MEMORY = torch.zeros(4096, dtype=torch.uint8)
views = st.builds(
    lambda dtype, steps, offset: MEMORY.view(dtype).as_strided(*zip(*steps, strict=True), offset),
    st.sampled_from([torch.uint8, torch.float32]),
    st.lists(st.tuples(st.integers(0, 4), st.integers(1, 12)), min_size=1, max_size=3),
    st.integers(0, 20),
)


def bytes_of(x):
    places = itertools.product(*map(range, x.shape))
    offsets = [x.storage_offset() + sum(map(operator.mul, place, x.stride())) for place in places]
    return {offset * x.itemsize + byte for offset in offsets for byte in range(x.itemsize)}


@given(views, views)
def test_overlap_is_exact(a, b):
    assert overlap(a, b) == bool(bytes_of(a) & bytes_of(b))


def test_column_slices_of_one_matrix_overlap_only_in_shared_columns():
    qkv = torch.zeros(5, 48)
    assert not overlap(qkv[:, :16], qkv[:, 16:32])
    assert overlap(qkv[:, :17], qkv[:, 16:32])
