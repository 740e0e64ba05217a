"""Mixture of experts on one card. Every operator that moves tokens builds on `permutation`."""
