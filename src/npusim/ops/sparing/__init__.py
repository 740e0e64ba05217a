"""Calls under `npusim size` that lack some values: what is computed, what is only outlined, and what is made up."""
