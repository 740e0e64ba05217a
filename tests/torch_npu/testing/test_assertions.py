import math
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch

from torch_npu.testing import testcase

case = testcase.TestCase()


def with_outliers(size, count, dtype=np.float32, base=1.0, error=0.5):
    x = np.full(size, base, dtype)
    y = x.copy()
    y[:count] += dtype(error)
    return x, y


@pytest.mark.parametrize(("dtype", "allowed"), [(np.float32, 2), (np.float64, 2), (np.float16, 20)])
def test_the_tolerance_is_also_the_share_of_outliers(dtype, allowed):
    case.assertRtolEqual(*with_outliers(20_000, allowed, dtype))
    with pytest.raises(AssertionError, match=f"result error: {allowed + 1} of 20000 elements"):
        case.assertRtolEqual(*with_outliers(20_000, allowed + 1, dtype))


def test_either_criterion_passes_the_whole_array_but_they_do_not_mix():
    large, tiny = with_outliers(4, 4, base=1e5, error=1), with_outliers(4, 4, base=1e-6, error=1e-5)
    case.assertRtolEqual(*large)
    case.assertRtolEqual(*tiny)
    with pytest.raises(AssertionError, match="4 of 8 elements"):
        case.assertRtolEqual(*map(np.concatenate, zip(large, tiny)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("check", [case.assertRtolEqual, case.assertEqual])
def test_a_failure_names_the_count_and_the_worst_element(check, dtype):
    x = torch.zeros(3, 4, dtype=dtype)
    y = x.clone()
    y[0, 1], y[2, 3] = 1, 7
    with pytest.raises(AssertionError, match=r"2 of 12 elements.* index \(2, 3\): 0.* against 7.* off by 7 : why"):
        check(x, y, message="why")


def test_bfloat16_allows_no_outlier_and_no_nan():
    x = torch.ones(20_000, dtype=torch.bfloat16)
    case.assertRtolEqual(x, x.clone())
    for other in (x.index_fill(0, torch.tensor(5), 2), x * math.nan):
        with pytest.raises(AssertionError, match="result error"):
            case.assertRtolEqual(x, other)


@pytest.mark.parametrize(
    ("x", "y", "phrase"),
    [
        (torch.ones(2), torch.ones(3), "shape error"),
        (torch.ones(2), torch.ones(2).half(), "dtype error"),
        (np.ones(2, np.float32), torch.ones(2), "dtype error"),
        (np.ones(2, np.complex64), np.ones(2, np.complex64), "required dtype"),
        (np.array([1, np.nan]), np.array([np.nan, 1]), "NaN on one side"),
        (np.array([np.inf]), np.array([np.inf]), "result error"),
        (np.array([True]), np.array([False]), "result error"),
        (1.0, 1.1, r"index \(\)"),
        ([torch.ones(1), torch.ones(1)], [torch.ones(1), torch.zeros(1)], "result error"),
    ],
)
def test_rtol_refusals(x, y, phrase):
    with pytest.raises(AssertionError, match=phrase):
        case.assertRtolEqual(x, y)


def test_rtol_conversions():
    case.assertRtolEqual(torch.tensor([1, 2]), [1, 2])
    case.assertRtolEqual([1.0, math.nan], torch.tensor([1.0, math.nan]))
    case.assertRtolEqual(torch.ones(2), torch.ones(2).half(), auto_trans_dtype=True)
    case.assertRtolEqual([1, 2], [1, 2, 3])  # the backend does not compare lengths


EQUAL = [
    (1.0, 1.000001),
    (torch.tensor(3), 3),
    (torch.ones(2), torch.ones(2, dtype=torch.int64)),
    (torch.tensor([math.nan]), torch.tensor([math.nan])),
    (torch.tensor([1 + 1j]), torch.tensor([1 + 1j])),
    (torch.tensor(True), np.True_),
    (torch.eye(2).to_sparse(), torch.eye(2).to_sparse()),
    ({"a": 1, "b": [2.0]}, {"b": [2.000001], "a": 1}),
    (np.ones((2, 2)), np.ones((2, 2), np.float32)),
    ((1, "x", None), [1, "x", None]),
]
UNEQUAL = [
    (1.0, 1.0001),
    (1e6, 1e6 + 1),
    (math.inf, math.inf),
    (torch.tensor([math.inf]), torch.tensor([math.inf])),
    (torch.ones(2), torch.ones(1, 2)),
    (torch.tensor([True]), torch.tensor([False])),
    (torch.eye(2).to_sparse(), torch.eye(2)),
    (torch.eye(2).to_sparse(), (torch.eye(2) * 2).to_sparse()),
    (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)),
    (np.ones(2), np.array([1, np.nan])),
    ([1], [1, 2]),
    ("ab", "ac"),
]


@pytest.mark.parametrize(("x", "y"), EQUAL)
def test_equal(x, y):
    case.assertEqual(x, y)


@pytest.mark.parametrize(("x", "y"), UNEQUAL)
def test_unequal(x, y):
    with pytest.raises(AssertionError):
        case.assertEqual(x, y)


def test_options_of_assert_equal():
    case.assertEqual(1.0, 1.05, 0.1)
    case.assertAlmostEqual(1.0, 1.004, places=2)
    case.assertEqual(torch.tensor([math.inf]), torch.tensor([math.inf]), allow_inf=True)
    with pytest.raises(AssertionError, match="third place"):
        case.assertEqual(1, 2, "third place")
    with pytest.raises(AssertionError, match="float16"):
        case.assertEqual(torch.ones(1), torch.ones(1).half(), exact_dtype=True)


def test_not_equal():
    case.assertNotEqual(torch.zeros(2), torch.tensor([0, 1e-3]))
    case.assertNotEqual(torch.tensor([True]), torch.tensor([False]))
    case.assertNotEqual(None, 1)
    for x, y in [(torch.zeros(2), torch.tensor([0, 1e-6])), ("a", "a"), (1, 1)]:
        with pytest.raises(AssertionError):
            case.assertNotEqual(x, y)


def test_warning_assertions_take_a_callable():
    def warn():
        warnings.warn("careful", stacklevel=1)

    case.assertWarns(warn)
    case.assertNotWarn(list)
    with case.maybeWarnsRegex(UserWarning, "care"):
        warn()
    with pytest.raises(AssertionError, match="no warning"):
        case.assertWarns(list)
    with pytest.raises(AssertionError, match="careful"), case.maybeWarnsRegex(UserWarning, "other"):
        warn()


def test_sparse_helpers():
    sparse, indices, values = case.genSparseTensor((3, 4, 2), 2, 5, is_uncoalesced=True)
    assert (indices.shape, values.shape) == ((2, 10), (10, 2))
    expected = torch.zeros(3, 4, 2).index_put_(tuple(indices), values, accumulate=True)
    torch.testing.assert_close(case.safeToDense(sparse), expected)
