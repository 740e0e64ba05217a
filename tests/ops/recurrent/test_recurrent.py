import contextlib
import warnings

import pytest
import torch
from formulas import call, refused
from support import assert_same_gradients, run_op
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import torch_npu

FLAGS = True, 1, 0.0, True, False, False
STEPS, BATCH, FEATURES, HIDDEN = 4, 3, 5, 2


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


def seeds_and_gradients(function, *inputs):
    results, pull = torch.func.vjp(function, *inputs)
    seeds = tuple(map(torch.randn_like, results))
    return seeds, pull(seeds)


def every_step(final):
    return final.expand(STEPS, BATCH, HIDDEN)


def lstm_operands():
    state = (1, BATCH, HIDDEN)
    return randn((STEPS, BATCH, FEATURES), (FEATURES + HIDDEN, 4 * HIDDEN), 4 * HIDDEN, state, state)


def plain_lstm(x, weight, bias, h, c):
    params = [weight[:FEATURES].T, weight[FEATURES:].T, bias, torch.zeros_like(bias)]
    return torch.lstm(x, (h, c), params, *FLAGS)


@pytest.fixture(autouse=True)
def without_onednn():
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # its LSTM has no functional gradient
        yield


def test_lstm():
    def fused(x, weight, bias, h, c):
        y, h, c, *_ = torch_npu.npu_lstm(x, weight, bias, x.new_empty(0), h, c, *FLAGS, False, False)
        return y, h[-1:], c[-1:]

    operands = x, weight, bias, h, c = lstm_operands()
    assert_same_gradients(fused, plain_lstm, *operands)
    saved = run_op("npu_lstm", x, weight, bias, torch.empty(0), h, c, *FLAGS, False, False)
    seeds, expected = seeds_and_gradients(plain_lstm, *operands)
    assert_close(run_op("npu_lstm_backward", *map(every_step, seeds), *operands, *saved), expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_lstm_over_padded_sequences(reverse):
    lengths, batch_sizes = [4, 3, 1], torch.tensor([3, 2, 2, 1])

    def one_by_one(x, weight, bias, h, c):
        turn = (lambda each: each.flip(0)) if reverse else (lambda each: each)
        runs = (plain_lstm(turn(x[:n, [at]]), weight, bias, h[:, [at]], c[:, [at]]) for at, n in enumerate(lengths))
        return (nn.utils.rnn.pad_sequence([turn(y[:, 0]) for y, _, _ in runs]),)

    operands = x, weight, bias, h, c = lstm_operands()
    saved = run_op("npu_lstm_data", x, batch_sizes, weight, bias, torch.tensor(lengths), h, c, *FLAGS, True, reverse)
    assert_close(saved[:1], one_by_one(*operands))
    seeds, expected = seeds_and_gradients(one_by_one, *operands)
    found = run_op("npu_lstm_data_backward", *seeds, None, None, x, batch_sizes, *operands[1:], *saved, reverse)
    assert_close(found, expected)


def test_lstm_cell():
    def plain(x, w_ih, w_hh, h, c, b_ih, b_hh):
        return torch.lstm_cell(x, (h, c), w_ih.T, w_hh.T, b_ih, b_hh)

    width, state = 4 * HIDDEN, (BATCH, HIDDEN)
    operands = randn((BATCH, FEATURES), (FEATURES, width), (HIDDEN, width), state, state, width, width)
    assert_same_gradients(lambda *x: torch_npu.npu_lstm_cell(*x)[1:3], plain, *operands)
    seeds, expected = seeds_and_gradients(plain, *operands)
    found = run_op("npu_lstm_cell_backward", None, *seeds, *operands[:5], *run_op("npu_lstm_cell", *operands))
    assert_close(found, tuple(expected[at] for at in (0, 1, 2, 5, 6, 3, 4)))


def test_gru():
    def plain(x, h, w_input, w_hidden, *biases):
        return torch.gru(x, h, [w_input.T, w_hidden.T, *biases], *FLAGS)

    def fused(*operands):
        y, h, *_ = torch_npu.npu_gru(*operands, torch.empty(0).npu(), *FLAGS)
        return y, h[-1:]

    width = 3 * HIDDEN
    operands = randn((STEPS, BATCH, FEATURES), (1, BATCH, HIDDEN), (FEATURES, width), (HIDDEN, width), width, width)
    assert_same_gradients(fused, plain, *operands)
    x, h, *params = operands
    saved = run_op("npu_gru", *operands, torch.empty(0), *FLAGS)
    seeds, expected = seeds_and_gradients(plain, *operands)
    found = run_op("npu_gru_backward", *map(every_step, seeds), x, *params, torch.empty(0), h, *saved)
    assert_close(found, tuple(expected[at] for at in (2, 3, 0, 4, 5, 1)))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize(("bias", "batch_first", "lengths"), [(True, True, None), (False, False, [4, 2, 2])])
def test_stacked_forms(kind, bias, batch_first, lengths):
    model = getattr(nn, kind.upper())(FEATURES, HIDDEN, 2, bias, batch_first, bidirectional=True)
    x = torch.randn(*((BATCH, STEPS) if batch_first else (STEPS, BATCH)), FEATURES, requires_grad=True)
    state = [torch.randn(4, BATCH, HIDDEN, requires_grad=True) for _ in range(2 if kind == "lstm" else 1)]
    hx, params = state if kind == "lstm" else state[0], list(model.parameters())
    packed = pack_padded_sequence(x, lengths) if lengths else x
    y, final = model(packed, hx)
    results = (pad_packed_sequence(y)[0] if lengths else y, *(final if kind == "lstm" else [final]))
    arguments = bias, 2, 0.0, True, True
    options = {"batch_first": batch_first, "batch_sizes": packed.batch_sizes if lengths else None}

    found = run_op(f"_{kind}_npu", x, hx, params, *arguments, **options)
    assert_close(found[: len(results)], results)
    seeds = list(map(torch.randn_like, results))
    expected = torch.autograd.grad(results, [x, *state, *params], seeds)
    with torch.no_grad():
        trace = found[len(results) :]
        dx, dh, dparams = run_op(
            f"_{kind}_npu_backward", *seeds, x, hx, params, *trace, *arguments, **options, opcheck=()
        )
    assert_close((dx, *(dh if kind == "lstm" else [dh]), *dparams), expected)


def test_a_misshapen_weight_is_named():
    x, weight, bias, h, c = lstm_operands()
    with pytest.raises(RuntimeError, match=r"bias must have shape \[4\*H\], where H is 2 as in h, but has \[7\]"):
        run_op("npu_lstm", x, weight, bias[1:], torch.empty(0), h, c, *FLAGS, False, False, opcheck=())


@contextlib.contextmanager
def warning_of(*names):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [str(each.message).split()[0] for each in caught if "has no effect" in str(each.message)] == list(names)


@pytest.mark.parametrize(
    ("name", "value"),
    [("has_biases", False), ("num_layers", 2), ("dropout", 0.5), ("bidirectional", True), ("batch_first", True)],
)
def test_one_layer_warns_of_an_option_that_the_chip_ignores(name, value):
    x, weight, bias, h, c = lstm_operands()
    options = dict(zip(("has_biases", "num_layers", "dropout", "train", "bidirectional", "batch_first"), FLAGS))

    def both(*flags):
        gru = x, h, weight[:FEATURES, :6], weight[FEATURES:, :6], bias[:6], bias[:6], torch.empty(0)
        return call("npu_lstm", x, weight, bias, torch.empty(0), h, c, *flags, False, False), call(
            "npu_gru", *gru, *flags
        )

    with warning_of():
        expected = both(*FLAGS)
    with warning_of(name, name):
        assert_close(both(*(options | {name: value}).values()), expected)


def test_lengths_that_the_chip_ignores_are_warned_of():
    (x, weight, bias, h, c), lengths = lstm_operands(), torch.tensor([4, 3, 1])
    with warning_of():
        call("npu_lstm", x, weight, bias, lengths, h, c, *FLAGS, True, False)
    with warning_of("seq_mask", "seq_length"):
        call("npu_lstm", x, weight, bias, lengths, h, c, *FLAGS, False, False)
        call("npu_gru", x, h, *randn((FEATURES, 6), (HIDDEN, 6), 6, 6), lengths, *FLAGS)
    with refused("seq_mask must lie in [0, 5), but spans 2 to 5"):
        call("npu_lstm", x, weight, bias, lengths + 1, h, c, *FLAGS, True, False)


def test_stacked_forms_warn_of_dropout_and_check_batch_sizes():
    x, h, *params = randn((STEPS, BATCH, FEATURES), (1, BATCH, HIDDEN), (6, FEATURES), (6, HIDDEN))
    for dropout, names in ((0.0, ()), (0.5, ("dropout",))):
        with warning_of(*names):
            call("_gru_npu", x, h, params, False, 1, dropout, True, False)
    with refused("batch_sizes must lie in [0, 4), but spans 1 to 4"):
        call("_gru_npu", x, h, params, False, 1, 0.0, True, False, batch_sizes=torch.tensor([4, 3, 2, 1]))


def test_a_cell_reads_every_row_of_a_gradient_without_the_step_dimension():
    operands = randn((BATCH, FEATURES), (FEATURES, 8), (HIDDEN, 8), (BATCH, HIDDEN), (BATCH, HIDDEN))
    grad, rest = torch.randn(BATCH, HIDDEN), (None, *operands, *call("npu_lstm_cell", *operands))
    expected = call("npu_lstm_cell_backward", None, grad, *rest)
    for grady in (grad, grad[None]):
        assert_close(call("npu_lstm_cell_backward", grady, None, *rest), expected)
