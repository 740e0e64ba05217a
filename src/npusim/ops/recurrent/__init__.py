"""LSTM and GRU under upstream's own names, with the gate values that they keep for backward."""
