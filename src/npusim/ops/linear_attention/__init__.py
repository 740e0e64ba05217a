"""The layers that carry a state along a sequence instead of a cache of keys."""
