"""A last look for errors as a process exits. Python ignores what `atexit` handlers raise, and exits with status 0."""

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing import util

_PRIORITY = -1000  # after multiprocessing has joined its workers and cleaned up


def fail_at_exit_if(errors: Callable[[], str]) -> None:
    """If `errors` gives any text when this process ends, print it and exit with status 1. No child inherits this."""
    util.Finalize(None, _finish, (errors,), exitpriority=_PRIORITY)  # unlike `atexit`, it runs in forked workers


def _finish(errors: Callable[[], str]) -> None:
    if not (text := errors()):
        return
    print(text, file=sys.stderr, flush=True)
    leaving = sys.exc_info()[1]
    if not multiprocessing.parent_process():  # let Python finish first
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)
    elif leaving is None or (isinstance(leaving, SystemExit) and not leaving.code):  # else its own error is to come
        sys.stdout.flush()
        os._exit(1)
