"""The model of an H100's sums, on terms that are few enough to add by hand."""

import numpy as np
import pytest

from tests.harness.tensor_cores import fused_sums, tf32x3


def dot(sums, left, right, dtype):
    a, b = (np.pad(np.array(each, dtype), (0, 32 - len(each))) for each in (left, right))
    return sums(a[None, :], b[:, None], np.zeros((1, 1), "f4")).item()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "left, right, expected",
    [
        pytest.param([1, 3 * 2**-12], [1, 2**-13], 1, id="toward zero"),
        pytest.param([1, *[2**-12] * 4], [1, *[2**-13] * 4], 1 + 2**-23, id="two more bits"),
        pytest.param([1, *[2**-13] * 8], [1, *[2**-13] * 8], 1, id="not three"),
        pytest.param([2**-14, 2**-13], [2**4, 2**-13], 2**-10 + 2**-26, id="normal"),
        pytest.param([2**-24, 2**-13], [2**14, 2**-13], 2**-10, id="subnormal"),
        pytest.param([0, 2**-13], [2**14, 2**-13], 2**-26, id="zero"),
    ],
)
def test_fp16_sums(left, right, expected, sign):
    assert dot(fused_sums, [sign * each for each in left], right, "f2") == sign * expected


def test_split_tf32_keeps_what_fp16_cuts_off():
    assert dot(tf32x3, [2**-24 + 2**-44, 2**-13], [2**14, 2**-13], "f4") == 2**-10 + 2**-26 + 2**-30
