"""Once `triton` can be imported, torch takes other paths. So these tests run in a process of their own: `make test`."""

import os

collect_ignore_glob = [] if os.environ.get("NPUSIM_TRITON") == "1" else ["test_*.py"]
