"""The `[ERROR]` line, for libraries that end their own messages with it."""

import functools

from npusim.target.errors import Code as ErrCode
from npusim.target.errors import suffix

__all__ = ["ErrCode", "dist_error", "graph_error", "ops_error", "prof_error", "pta_error"]

pta_error = functools.partial(suffix, module="PTA")
ops_error = functools.partial(suffix, module="OPS")
dist_error = functools.partial(suffix, module="DIST")
graph_error = functools.partial(suffix, module="GRAPH")
prof_error = functools.partial(suffix, module="PROF")
