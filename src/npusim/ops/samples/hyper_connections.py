"""Samples of the hyper-connections, with 4 streams of 16."""

from npusim.ops.samples import Calls, call, floats, samples, scales


@samples("npu_mhc_pre")
def _pre() -> Calls:
    yield call(floats(2, 3, 4, 16), scales(24, 64), scales(3), scales(24), gamma=scales(4, 16), out_flag=1)
    yield call(floats(5, 4, 16), scales(8, 64), scales(2), scales(8))


@samples("npu_mhc_pre_backward")
def _pre_backward() -> Calls:
    grads = floats(5, 16), scales(5, 4), scales(5, 4, 4)
    saved = scales(5), scales(5, 24), scales(5, 4), scales(5, 4)
    yield call(floats(5, 4, 16), scales(24, 64), scales(3), *grads, *saved, scales(4, 16), 1e-6, floats(5, 4, 16))


@samples("npu_mhc_post")
def _post() -> Calls:
    yield call(floats(2, 3, 4, 16), scales(2, 3, 4, 4), floats(2, 3, 16), scales(2, 3, 4))
    yield call(floats(5, 4, 16), None, floats(5, 16), scales(5, 4))


@samples("npu_mhc_post_backward")
def _post_backward() -> Calls:
    for h_res in (scales(5, 4, 4), None):
        yield call(floats(5, 4, 16), floats(5, 4, 16), h_res, floats(5, 16), scales(5, 4))


@samples("npu_mhc_sinkhorn")
def _sinkhorn() -> Calls:
    yield call(scales(5, 4, 4), num_iters=2, out_flag=1)
    yield call(scales(2, 3, 6, 6), num_iters=2)


@samples("npu_mhc_sinkhorn_backward")
def _sinkhorn_backward() -> Calls:
    yield call(scales(5, 4, 4), scales(640), scales(160))
