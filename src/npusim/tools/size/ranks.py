"""`python -m npusim.tools.size.ranks RANKS CARDS PLAYED ARGUMENTS...` starts some ranks of a job, as torchrun would."""

import os
import socket
import subprocess
import sys
import time

_ADDRESS = "127.0.0.1"
_POLL_SECONDS = 0.05


def _environment(rank: int, ranks: int, cards: int, port: int) -> dict[str, str]:
    machine = rank // cards
    numbers = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), ranks),
        **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0),
        "LOCAL_RANK": rank % cards,
        "LOCAL_WORLD_SIZE": min(cards, ranks - machine * cards),
        "GROUP_RANK": machine,
        "GROUP_WORLD_SIZE": -(-ranks // cards),
        "MASTER_PORT": port,
    }
    # With the store in this process, no rank waits for the others to arrive.
    texts = {"MASTER_ADDR": _ADDRESS, "TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": "npusim"}
    defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "ROLE_NAME": "default"}
    return defaults | os.environ | texts | {name: str(number) for name, number in numbers.items()}


def main(ranks: int, cards: int, played: list[int], arguments: list[str]) -> int:
    listener = socket.create_server((_ADDRESS, 0))
    port = listener.getsockname()[1]
    command = [sys.executable, "-u", *arguments]
    processes = [subprocess.Popen(command, env=_environment(rank, ranks, cards, port)) for rank in played]
    try:
        os.environ["NPUSIM_AUTOLOAD"] = "0"
        from torch.distributed import TCPStore

        store = TCPStore(_ADDRESS, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        while True:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses:
                del store
                status = next(filter(None, statuses), 0)
                return status if status >= 0 else 128 - status
            time.sleep(_POLL_SECONDS)
    finally:
        for process in processes:
            process.terminate()


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), [int(rank) for rank in sys.argv[3].split(",")], sys.argv[4:]))
