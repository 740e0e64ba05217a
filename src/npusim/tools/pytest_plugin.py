"""pytest's options and marker. Nothing else is loaded, and torch is not imported, unless one of them is used."""

import pytest

MARKER = "npu_expect"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("npusim", "simulated Ascend NPU").addoption
    add("--npu-chip", metavar="CHIP", help="simulate this chip, such as 910B, 910_93, 310P or 950")
    add("--npu-cann", metavar="RELEASE", help="simulate this release of CANN")
    add("--npu-check", action="store_true", help="carry on past what the chip refuses, and fail the test that did it")
    add(
        "--npu-fail-on",
        choices=("error", "warning"),
        default="warning",
        help="the mildest finding that fails a test under --npu-check (default: warning)",
    )
    add("--npu-triton", action="store_true", help="make `import triton` give npusim's Triton-Ascend")
    add("--npu-disable", action="append", default=[], metavar="RULE", help="turn a rule off; may be repeated")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """The machine must be chosen before a conftest.py imports torch."""
    options = early_config.known_args_namespace
    chooses_machine = options.npu_chip is not None or options.npu_cann is not None
    if chooses_machine or options.npu_check or options.npu_disable or options.npu_triton:
        from npusim.tools.check import pytest_session

        pytest_session.prepare(early_config, options)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}(*rules): under --npu-check, the test must break these chip rules")
