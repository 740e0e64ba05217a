"""`npusim provide`: records that tell pip and `importlib.metadata` that Huawei's packages are installed."""

import argparse
import shutil
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from npusim.integration import provided
from npusim.target.installation import is_provided, records

_TRITON = "triton-ascend"
_NAMES = ("torch-npu", _TRITON)


def _default_version(name: str) -> str:
    if name == _TRITON:
        return "3.2.0"
    torch = Version(metadata.version("torch"))
    return f"{torch.major}.{torch.minor}.0"


def parse(text: str) -> tuple[str, str]:
    """The name and the version in `torch-npu` or `torch-npu==2.10.0`."""
    advice = f"Write {' or '.join(_NAMES)}, alone or with ==VERSION."
    try:
        wanted = Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{text!r} is not a requirement. {advice}") from None
    name, pins = canonicalize_name(wanted.name), list(wanted.specifier)
    if name not in _NAMES:
        raise ValueError(f"npusim does not stand in for {wanted.name!r}. {advice}")
    is_exact = len(pins) <= 1 and all(pin.operator in ("==", "===") and "*" not in pin.version for pin in pins)
    if wanted.url or wanted.extras or wanted.marker or not is_exact:
        raise ValueError(f"{text!r} does not name one version. {advice}")
    return name, str(Version(pins[0].version)) if pins else _default_version(name)


def _write(name: str, version: str, site: Path) -> None:
    stem = name.replace("-", "_")
    folder = f"{stem}-{version}.dist-info"
    files = {f"{folder}/{file}": text for file, text in records(name, version).items()}
    if name == _TRITON:
        files["npusim-triton-ascend.pth"] = f"import sys; sys.path.insert(0, {str(provided.TRITON_FOLDER)!a})\n"
    # Only these are listed, so `pip uninstall` leaves npusim's own `torch_npu` alone.
    files[f"{folder}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{folder}/RECORD"))
    for earlier in site.glob(f"{stem}-*.dist-info"):
        shutil.rmtree(earlier)
    (site / folder).mkdir()
    for path, text in files.items():
        (site / path).write_text(text, encoding="ascii")


def provide(requirements: list[str], site: Path) -> None:
    versions = dict(map(parse, requirements))
    for name in versions:
        for found in metadata.distributions(name=name):
            if not is_provided(found):
                raise ValueError(
                    f"The real {name} {found.version} is installed, and npusim will not overwrite it. "
                    f"Use another environment, or run `pip uninstall {name}` first."
                )
    for name, version in versions.items():
        try:
            _write(name, version, site)
        except OSError as error:
            raise ValueError(f"cannot write to {site} ({error.strerror}). Use a virtual environment.") from None
        print(f"Provided {name} {version}. `pip uninstall {name}` undoes it.")


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    provide(arguments.requirements, Path(str(metadata.distribution("npusim").locate_file(""))))
    return 0
