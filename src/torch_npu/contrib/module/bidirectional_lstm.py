"""A bidirectional LSTM made of two plain ones."""

import torch
from torch import Tensor, nn

from torch_npu.contrib._checks import deprecated


class BiLSTM(nn.Module):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        deprecated("BiLSTM", "torch.nn.LSTM with bidirectional=True")
        self.fw_rnn, self.bw_rnn = (nn.LSTM(input_size, hidden_size) for _ in range(2))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([self.fw_rnn(inputs)[0], self.bw_rnn(inputs.flip(0))[0].flip(0)], 2)
