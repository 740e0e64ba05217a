"""The base class of Ascend test files. Its assertions differ from unittest's and from PyTorch's."""

import math
import os
import random
import re
import sys
import unittest
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from numbers import Number
from typing import Any

import expecttest
import numpy as np
import torch

from torch_npu.testing._comparisons import absolute_mismatch, describe, relative_mismatch
from torch_npu.testing.common_utils import is_iterable, set_npu_device

__all__ = ["TestCase", "run_tests"]

__unittest = True  # unittest and pytest leave this module's frames out of tracebacks


def run_tests() -> None:
    """Run the calling file's tests. With `IN_CI=1`, also write JUnit XML under `TEST_REPORT_PATH`."""
    if os.environ.get("IN_CI") != "1":
        unittest.main()
        return
    from xmlrunner import XMLTestRunner

    caller = sys._getframe(1).f_code.co_filename.removesuffix(".py").replace("/", ".")
    folder = os.path.join(os.environ.get("TEST_REPORT_PATH", "test-reports"), caller)
    unittest.main(testRunner=XMLTestRunner(output=folder, verbosity=2 if {"-v", "--verbose"} & {*sys.argv} else 1))


def _both(kind: Any, x: object, y: object) -> bool:
    return isinstance(x, kind) and isinstance(y, kind)


def _item(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value


def _quantisation(tensor: torch.Tensor) -> list[Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        parameters: list[Any] = [tensor.q_scale(), tensor.q_zero_point()]
    else:
        parameters = [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()]
    return [tensor.qscheme(), tensor.dtype, parameters, tensor.int_repr().int()]


@contextmanager
def _recorded_warnings() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


class TestCase(expecttest.TestCase):
    _precision = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    def __init__(self, method_name: str = "runTest") -> None:
        super().__init__(method_name)

    @property
    def precision(self) -> float:
        return self._precision

    @precision.setter
    def precision(self, prec: float) -> None:
        self._precision = prec

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        for seed_with in (torch.manual_seed, random.seed):
            seed_with(int(os.environ.get("SEED", 666)))

    def _fail_for(self, reason: str | None, message: str | None) -> None:
        if reason:
            self.fail(f"{reason} : {message}" if message else reason)

    def _tolerance_and_message(self, prec: Any, message: Any) -> tuple[float, Any]:
        if isinstance(prec, str) and message == "":
            return self.precision, prec
        return self.precision if prec is None else prec, message

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Fail if more than a `prec` share of elements is off by `prec` absolutely, and as many are relatively."""
        if _both(Sequence, x, y):
            for pair in zip(x, y):
                TestCase.assertRtolEqual(self, pair[0], pair[1], prec, prec16, auto_trans_dtype, message)
            return
        if isinstance(x, Sequence) and isinstance(y, torch.Tensor):
            x = torch.as_tensor(x, dtype=y.dtype)
        elif isinstance(y, Sequence) and isinstance(x, torch.Tensor):
            y = torch.as_tensor(y, dtype=x.dtype)
        elif _both(Number, x, y):
            x, y = np.array(x), np.array(y)
        elif auto_trans_dtype and _both(torch.Tensor, x, y):
            x = x.to(y.dtype)
        if not (_both(torch.Tensor, x, y) or _both(np.ndarray | np.generic, x, y)):
            kinds = f"{type(x).__name__} against {type(y).__name__}"
            self._fail_for(f"dtype error: {kinds}; pass two tensors, arrays, numbers or sequences", message)
        self._fail_for(relative_mismatch(x, y, prec, prec16), message)

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: Any = None,
        message: Any = "",
        allow_inf: bool | None = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Compare numbers, tensors and containers of them to an absolute tolerance, by default `self.precision`."""
        prec, message = self._tolerance_and_message(prec, message)
        check_dtype = self.exact_dtype if exact_dtype is None else exact_dtype
        exactly = super().assertEqual

        def numbers(a: Any, b: Any) -> None:
            if math.inf not in (abs(a), abs(b)):
                if not abs(a - b) <= prec:
                    self._fail_for(f"{a} and {b} differ by more than {prec:g}", message)
            elif allow_inf:
                exactly(a, b, message)
            else:
                self._fail_for(f"Expected finite numeric values, not {a} and {b}; pass allow_inf=True", message)

        def tensors(a: torch.Tensor, b: torch.Tensor) -> None:
            exactly((a.is_sparse, a.is_quantized), (b.is_sparse, b.is_quantized), message)
            if a.is_sparse:
                a, b = a.coalesce(), b.coalesce()
                compare((a._indices(), a._values()), (b._indices(), b._values()))
            elif a.is_quantized:
                compare(_quantisation(a), _quantisation(b))
            else:
                if check_dtype:
                    exactly(a.dtype, b.dtype, message)
                self._fail_for(absolute_mismatch(a, b, prec, bool(allow_inf)), message)

        def compare(a: Any, b: Any) -> None:
            if isinstance(a, Number) or isinstance(b, Number):
                numbers(_item(a), _item(b))
            elif isinstance(a, np.bool_) or isinstance(b, np.bool_):
                exactly(_item(a), _item(b), message)
            elif _both(torch.Tensor, a, b):
                tensors(a, b)
            elif _both(OrderedDict, a, b):
                compare(a.items(), b.items())
            elif _both(dict, a, b):
                exactly(set(a), set(b), message)
                compare(list(a.values()), [b[key] for key in a])
            elif _both(str | bytes, a, b) or _both(set, a, b) or not (is_iterable(a) and is_iterable(b)):
                exactly(a, b, message)
            elif len(a) != len(b):
                self._fail_for(f"lengths differ: {len(a)} != {len(b)}", message)
            elif _both(np.ndarray, a, b) and a.shape == b.shape and {a.dtype.kind, b.dtype.kind} <= {*"fiu"}:
                arrays(a, b)
            else:
                for pair in zip(a, b):
                    compare(*pair)

        def arrays(a: np.ndarray, b: np.ndarray) -> None:
            """`numbers` on every element at once."""
            with np.errstate(all="ignore"):
                right = np.where(np.isinf(a) | np.isinf(b), bool(allow_inf) & (a == b), np.abs(a - b) <= prec)
            self._fail_for(None if right.all() else describe(a, b, ~right, f"by more than {prec:g}"), message)

        compare(x, y)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        self.assertEqual(x, y, 10**-places if places else delta, msg, allow_inf)

    def assertNotEqual(self, x: Any, y: Any, prec: Any = None, message: Any = "") -> None:
        """Tensors must differ by at least `prec` somewhere, or in where their NaNs are."""
        prec, message = self._tolerance_and_message(prec, message)
        if _both(torch.Tensor, x, y):
            self.assertGreater(x.numel(), 0, message)
            x, y = x.detach().cpu(), y.detach().cpu().to(x.dtype)
            if torch.equal(x.isnan(), y.isnan()):
                distance = x ^ y if x.dtype == torch.bool else (x - y).abs()
                self.assertGreaterEqual(distance.masked_fill(x.isnan(), 0).max().item(), prec, message)
            return
        if not (is_iterable(x) and is_iterable(y)):
            with suppress(TypeError):
                if abs(x - y) >= prec:
                    return
        super().assertNotEqual(x, y, message)

    def assertTensorsSlowEqual(self, x: torch.Tensor, y: torch.Tensor, prec: Any = None, message: str = "") -> None:
        self.assertEqual(x, y, prec, message, exact_dtype=True)
        self.assertEqual(y, x, prec, message)  # one direction alone misses a negative int8 difference

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        self.assertTrue(any(member is obj for member in iterable), "object not found in iterable")

    def assertExpectedRaises(self, exc_type: Any, call_fn: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Compare the error's text with an expect file, through the `assertExpected` that a subclass supplies."""
        subname = kwargs.pop("subname", None)
        with self.assertRaises(exc_type, msg="Did not raise when expected to") as raised:
            call_fn(*args, **kwargs)
        self.assertExpected(str(raised.exception), subname)  # type: ignore[attr-defined]

    def assertExpectedStripMangled(self, s: str, subname: str | None = None) -> None:
        self.assertExpected(re.sub("__torch__[^ ]+", "", s), subname)  # type: ignore[attr-defined]

    def assertWarns(self, call_fn: Callable[[], object], msg: str = "") -> None:  # type: ignore[override]
        """Unlike unittest's, this takes the function to call, not a category."""
        with _recorded_warnings() as caught:
            call_fn()
        self._fail_for(None if caught else "no warning was given", msg)

    def assertNotWarn(self, call_fn: Callable[[], object], msg: str = "") -> None:
        with _recorded_warnings() as caught:
            call_fn()
        self._refuse_warnings(caught, msg)

    @contextmanager
    def maybeWarnsRegex(self, category: type[Warning], regex: str = "") -> Iterator[None]:
        """Allow this warning and no other: for warnings that are given once in a process."""
        with _recorded_warnings() as caught:
            warnings.filterwarnings("ignore", regex, category)
            yield
        self._refuse_warnings(caught, None)

    def _refuse_warnings(self, caught: list[warnings.WarningMessage], message: str | None) -> None:
        listed = "".join(f"\n{w.filename}:{w.lineno}: {w.category.__name__}: {w.message}" for w in caught)
        self._fail_for(listed and f"Caught unexpected warnings:{listed}", message)

    def genSparseTensor(
        self, size: Sequence[int], sparse_dim: int, nnz: int, is_uncoalesced: bool, device: Any = "cpu"
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A random COO tensor, with copies of its indices and values. An uncoalesced one has every index twice."""
        if nnz and 0 in size[:sparse_dim]:
            raise RuntimeError(f"invalid arguments: a tensor of size {tuple(size)} cannot hold {nnz} entries")
        copies = 2 if is_uncoalesced else 1
        extents = torch.tensor(size[:sparse_dim], device=device)[:, None]
        indices = (torch.rand(sparse_dim, nnz, device=device) * extents).long().repeat(1, copies)
        values = torch.randn(nnz * copies, *size[sparse_dim:], device=device)
        sparse = torch.sparse_coo_tensor(indices, values, tuple(size), check_invariants=False)
        sparse = sparse if is_uncoalesced else sparse.coalesce()
        return sparse, sparse._indices().clone(), sparse._values().clone()

    def safeCoalesce(self, t: torch.Tensor) -> torch.Tensor:
        """`t.coalesce()`, checked against summing the repeated entries directly."""
        coalesced = t.coalesce()
        self.assertTrue(coalesced.is_coalesced())
        if t._nnz():
            indices, slots = t._indices().cpu().unique(dim=1, return_inverse=True)
            values = t._values().cpu()
            sums = values.new_zeros(indices.shape[1], *values.shape[1:]).index_add_(0, slots, values)
            self.assertEqual((coalesced._indices(), coalesced._values()), (indices, sums))
        return coalesced

    def safeToDense(self, t: torch.Tensor) -> torch.Tensor:
        return self.safeCoalesce(t).to_dense()
