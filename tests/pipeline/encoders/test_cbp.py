"""Compact bilinear pooling against its definition."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.encoders.cbp import CBP


@given(st.integers(1, 9), st.integers(1, 9), st.integers(2, 12), st.integers(0, 99))
def test_cbp_is_the_count_sketch_of_the_outer_product(left_width, right_width, output_width, seed):
    cbp = CBP(left_width, right_width, output_width, seed)
    generator = torch.Generator().manual_seed(seed)
    left = torch.randn(left_width, generator=generator)
    right = torch.randn(right_width, generator=generator)
    expected = torch.zeros(output_width)
    for i, j in np.ndindex(left_width, right_width):
        bucket = (cbp.left.bucket[i] + cbp.right.bucket[j]) % output_width
        expected[bucket] += cbp.left.sign[i] * cbp.right.sign[j] * left[i] * right[j]
    torch.testing.assert_close(cbp(left, right), expected, atol=1e-5, rtol=0)
