"""`python keeper.py PIPE COMMAND...` starts the command, and adopts its orphans, so that they can still be found.

It writes the command's process id to the pipe, later its exit status, and lives until no descendant is left.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_CHILD_SUBREAPER = 36


def _keep(pipe: int, command: list[str]) -> None:
    for number in STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # unlike SIG_IGN, the program does not inherit this
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    program = subprocess.Popen(command)
    with contextlib.suppress(ChildProcessError, BrokenPipeError):
        os.write(pipe, b"%d\n" % program.pid)
        while True:
            ended, status = os.wait()
            if ended == program.pid:
                os.write(pipe, b"%d\n" % os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    _keep(int(sys.argv[1]), sys.argv[2:])
