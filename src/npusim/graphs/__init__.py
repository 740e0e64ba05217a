"""Graph capture and replay. A capture makes each call without values and records it; only a replay computes."""
