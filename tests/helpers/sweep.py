"""Makes wrong versions of every sample call, and fails on a crash, a hang, or errors that name no argument.

Each overload runs in processes of its own, so a crash costs one call. It also fails where a call without values
differs from the computed one.
"""

import argparse
import collections
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
from datetime import timedelta

os.environ.update(NPUSIM_MEMORY="1GiB", OMP_NUM_THREADS="1")  # a huge size meets the card's limit, not the host's

import torch
import torch._dynamo  # Meta kernels import it, and the children would each do so
import torch.distributed as dist
from ranks import LOOPBACK, hcom
from sample_calls import disagreement, on_chip, outcome, wrong_cases

from npusim.ops import samples

SECONDS = 20  # for one call, of the processor's time
HOST_MEMORY = 4 << 30
SHARE_NAMED = 0.99


def verdict(case, computed):
    if computed.kind in ("results", "out of memory"):
        return computed.kind
    if case.kind == "other dtype":  # a dtype is refused only where a source says so
        return "error for a dtype"
    declared = case.source.operator
    words = set(re.findall(r"\w+", computed.detail)) if computed.kind != "internal error" else set()
    named = {name for name in declared.defaults if {name, declared.published(name)} & words}
    return "error that names it" if case.argument in named else "error that names another" if named else "unnamed error"


def work(source, rank, start, folder, options, pipe):
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    resource.setrlimit(resource.RLIMIT_DATA, (HOST_MEMORY, HOST_MEMORY))
    with on_chip(source.chip):
        if source.ranks:
            os.environ.update(LOOPBACK)
            torch.npu.set_device(rank)
            dist.init_process_group("hccl", f"file://{folder}/store", timedelta(seconds=60), source.ranks, rank)
        for case in wrong_cases(source, (hcom(), rank) if source.ranks else (), options.most)[start:]:
            signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
            signal.alarm(10 * SECONDS)
            pipe.send(("started", str(case)))
            computed = outcome(case)
            difference = None if options.computed_only else disagreement(case, computed)
            pipe.send((verdict(case, computed), f"{case}\n    {str(computed.detail)[:300]}"))
            if difference:
                pipe.send(("difference without values", difference))


def sweep(source, options):
    """Yields (verdict, text) for each call, as the first rank saw it."""
    context, start = multiprocessing.get_context("fork"), 0
    while True:
        running = None
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = context.Pipe(duplex=False)
            ends = [theirs, *[argparse.Namespace(send=id)] * (source.ranks - 1)]
            ranks = [
                context.Process(target=work, args=(source, r, start, folder, options, end))
                for r, end in enumerate(ends)
            ]
            for process in reversed(ranks[1:]):
                process.start()
            ranks[0].start()
            theirs.close()
            while multiprocessing.connection.wait([ours, ranks[0].sentinel]) and ours.poll():
                try:
                    kind, text = ours.recv()
                except EOFError:
                    break
                running, start = (text, start + 1) if kind == "started" else (None, start)
                if not running:
                    yield kind, text
            for process in ranks:
                process.join(5)
                process.kill()
        code = ranks[0].exitcode
        if code:
            yield (
                "hang" if -code in (signal.SIGVTALRM, signal.SIGALRM) else "crash",
                f"{running or source}: exit {code}",
            )
        if not (code and running):
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="*", help="families, or whole names of operators (default: all)")
    parser.add_argument("--most", type=int, metavar="N", help="a seeded choice of N calls from each source of samples")
    parser.add_argument("--computed-only", action="store_true", help="make no calls without values")
    options = parser.parse_args()
    counts = collections.Counter()
    faults = ("crash", "hang", "difference without values")
    for source in (source for sources in samples.load().values() for source in sources):
        if not options.match or {source.operator.family, source.operator.name} & {*options.match}:
            for kind, text in sweep(source, options):
                counts[kind] += 1
                if kind in (*faults, "unnamed error"):
                    print(f"{kind}: {text}", flush=True)
    named = counts["error that names it"] + counts["error that names another"]
    share = named / max(named + counts["unnamed error"], 1)
    print(
        *(f"{count:7,} {kind}" for kind, count in counts.most_common()),
        f"{share:7.1%} of errors name an argument",
        sep="\n",
    )
    return int(share < SHARE_NAMED or any(counts[kind] for kind in faults))


if __name__ == "__main__":
    sys.exit(main())
