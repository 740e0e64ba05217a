"""`torch_npu_run`: `torchrun` with a static rendezvous. Upstream's has a faster store, for very large clusters."""

import argparse
from collections.abc import Sequence

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import record

__all__ = ["parse_args"]


def parse_args(args: Sequence[str] | None) -> argparse.Namespace:
    parser = torchrun.get_args_parser()
    parser.add_argument("--enable_tiered_parallel_tcpstore", default="false", help="accepted, and has no effect here")
    return parser.parse_args(args)


@record
def _main(args: Sequence[str] | None = None) -> None:
    settings = parse_args(args)
    settings.rdzv_backend = "static"
    torchrun.run(settings)


if __name__ == "__main__":
    _main()
