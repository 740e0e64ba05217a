"""Limits of custom operators that are conditions on the arguments alone. `limits.bound` declares one."""
