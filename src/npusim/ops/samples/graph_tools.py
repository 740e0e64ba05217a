"""Samples of the operators that look inside a graph. Those that save write into the working folder."""

from npusim.ops.samples import Calls, call, floats, samples


@samples("print_npugraph_tensor")
def _print() -> Calls:
    yield call(floats(2), tensor_name="x")


@samples("save_npugraph_tensor")
def _save() -> Calls:
    yield call(floats(2, 3), save_path="sample.pt", overwrite=True)


@samples("save_npugraph_tensor.tensor_list")
def _save_list() -> Calls:
    yield call([floats(2, 3), floats(4)], save_path="samples.pt")


@samples("super_kernel_scope_begin", "super_kernel_scope_end")
def _scope() -> Calls:
    yield call("fused")
