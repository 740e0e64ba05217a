"""Activations, gated linear units and fused softmaxes."""
