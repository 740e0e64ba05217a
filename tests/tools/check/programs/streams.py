"""Racy cases and their near twins. A line that must be reported ends with `# RULE`; `# earlier` is its other half."""

import threading

import torch

npu = torch.npu
main, side, third = npu.current_stream(), npu.Stream(), npu.Stream()
CASES = []


def fresh(*shape):
    tensor = torch.ones(*shape or (8,), device="npu")
    npu.synchronize()
    return tensor


@CASES.append
def read_after_write():
    x = torch.ones(8, device="npu")  # earlier
    with npu.stream(side):
        return x, x * 2  # stream-race


@CASES.append
def write_after_read():
    x = fresh()
    y = x + 1  # earlier
    with npu.stream(side):
        return y, x.zero_()  # stream-race


@CASES.append
def write_after_write_through_out():
    x, y = fresh(), fresh()
    with npu.stream(side):
        torch.add(y, 1, out=x)  # earlier
    return y, x.fill_(2)  # stream-race


@CASES.append
def two_readers():
    x = fresh()
    with npu.stream(side):
        y = x + 1
    return x, y, x + 2


@CASES.append
def wait_stream_through_a_third():
    x = torch.ones(8, device="npu")
    third.wait_stream(main)
    side.wait_stream(third)
    with npu.stream(side):
        return x, x * 2


@CASES.append
def wait_the_wrong_way_round():
    x = torch.ones(8, device="npu")  # earlier
    main.wait_stream(side)
    with npu.stream(side):
        return x, x * 2  # stream-race


@CASES.append
def event_recorded_too_soon():
    x = fresh()
    event = main.record_event()
    x.add_(1)  # earlier
    side.wait_event(event)
    with npu.stream(side):
        return x, x * 2  # stream-race


@CASES.append
def each_way_for_the_host_to_wait():
    waits = [
        lambda x: side.synchronize(),
        lambda x: side.query(),
        lambda x: side.record_event().synchronize(),
        lambda x: side.record_event().query(),
        lambda x: npu.synchronize(),
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: torch.ones(8).to("npu", non_blocking=True),
    ]
    for wait in waits:
        with npu.stream(side):
            x = torch.ones(8, device="npu")
            wait(x)
        x.zero_()
        main.synchronize()


@CASES.append
def a_pinned_copy_does_not_wait():
    with npu.stream(side):
        x = torch.ones(8).pin_memory().to("npu", non_blocking=True)  # earlier
    return x, x + 1  # stream-race


@CASES.append
def waiting_for_another_stream_does_not_help():
    with npu.stream(side):
        x = torch.ones(8, device="npu")  # earlier
    torch.ones(1, device="npu").item()
    return x, x + 1  # stream-race


@CASES.append
def disjoint_rows_and_columns():
    x, y = fresh(4, 6), fresh(4, 6)
    with npu.stream(side):
        x[:2].add_(1)
        y[:, ::2].add_(1)
    x[2:].add_(1)
    y[:, 1::2].add_(1)
    return x, y


@CASES.append
def a_row_crosses_a_column():
    x = fresh(4, 6)
    with npu.stream(side):
        x[1].add_(1)  # earlier
    return x[:, 5].add_(1)  # stream-race


@CASES.append
def the_first_of_many_rows():
    x = fresh(500, 2)
    with npu.stream(side):
        for row in x:
            row.fill_(2)  # earlier
    return x, x[0] + 1  # stream-race


@CASES.append
def a_fused_operator_and_a_list():
    x, weight = fresh(2, 8), fresh()
    with npu.stream(side):
        y = torch.ops.npu.npu_rms_norm(x, weight)[0]  # earlier
    return x, y, weight, torch.cat([x, y])  # stream-race


@CASES.append
def a_copy_between_cards():
    x = torch.ones(8, device="npu:0")
    y = x.to("npu:1") + 1
    return x.zero_(), y.to("npu:0") + 1


@CASES.append
def autograd_orders_its_own_streams():
    weight = fresh().requires_grad_()
    with npu.stream(side):
        hidden = weight * 2
    main.wait_stream(side)
    hidden.sin().sum().backward()
    return hidden, weight.grad + 1


@CASES.append
def two_threads_on_one_stream():
    x = torch.ones(8, device="npu")
    thread = threading.Thread(target=lambda: x.add_(1))
    thread.start()
    thread.join()
    return x + 1


@CASES.append
def freed_while_in_use():
    x = fresh(1 << 20)
    with npu.stream(side):
        y = x + 1  # earlier
    del x
    return y, torch.zeros(1 << 20, device="npu")  # stream-reuse


@CASES.append
def freed_after_record_stream():
    x = fresh(1 << 20)
    with npu.stream(side):
        y = x + 1
    x.record_stream(side)
    del x
    return y, torch.zeros(1 << 20, device="npu")


@CASES.append
def freed_after_record_stream_of_another():
    x = fresh(1 << 20)
    with npu.stream(side):
        y = x + 1  # earlier
    x.record_stream(third)
    del x
    return y, torch.zeros(1 << 20, device="npu")  # stream-reuse


@CASES.append
def freed_and_then_waited_for():
    x = fresh(1 << 20)
    with npu.stream(side):
        y = x + 1
    del x
    main.wait_stream(side)
    return y, torch.zeros(1 << 20, device="npu")


@CASES.append
def a_captured_graph():
    x, graph = fresh(), npu.NPUGraph()
    with npu.graph(graph):
        y = x.add_(1) * 2
    x.zero_()
    graph.replay()
    return y + 1


@CASES.append
def a_graph_replayed_on_another_stream():
    x, graph = fresh(), npu.NPUGraph()
    with npu.graph(graph):
        y = x * 2
    x.zero_()  # earlier
    with npu.stream(side):
        graph.replay()  # stream-race
    return x, y


for case in CASES:
    held = case()
    npu.synchronize()
    del held
