"""Compiles the C++ core against the installed torch, once, and caches it."""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from npusim.target.installation import cache_dir

SOURCES = Path(__file__).with_name("csrc")
SUPPORTED_TORCH = ((2, 9), (2, 14))


class BuildError(ImportError):
    """The core cannot be built here. An ImportError, so that `try: import torch_npu` works as callers expect."""


def _flags() -> list[str]:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    extra = shlex.split(os.environ.get("NPUSIM_CXXFLAGS", ""))
    code = ["-std=c++20", "-O2", "-fopenmp-simd", "-DNDEBUG", "-w", abi]  # that flag needs no library
    return [*code, "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden", *extra]


def library_path() -> Path:
    """Where the core for this torch build and these sources is, or will be."""
    digest = hashlib.sha256(repr((torch.version.git_version, platform.machine(), _flags())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return cache_dir() / f"core-torch{torch.__version__}-{digest.hexdigest()[:16]}.so"


def check_torch(version: str) -> None:
    oldest, newest = SUPPORTED_TORCH
    if not oldest <= tuple(int(part) for part in version.split(".")[:2]) <= newest:
        low, high = (".".join(map(str, release)) for release in SUPPORTED_TORCH)
        raise BuildError(f"npusim supports torch {low} to {high}, but {version} is installed. Install one of those.")


def _compile(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    torch_dir = Path(torch.__file__).parent
    # One translation unit, because reading torch's headers is most of the work.
    unit = "".join(f'#include "{source.name}"\n' for source in sorted(SOURCES.glob("*.cpp")))
    command = [*compiler, *_flags(), f"-I{SOURCES}", f"-isystem{torch_dir / 'include'}", "-xc++", "-"]
    command += ["-o", str(target), f"-L{torch_dir / 'lib'}", "-lc10", "-ltorch_cpu"]
    try:
        result = subprocess.run(command, input=unit, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(
            f"npusim needs a C++ compiler to build its core, and cannot run {compiler[0]!r} ({error.strerror}). "
            "Install g++ or clang++ (for example `apt-get install g++`), or name one in CXX."
        ) from None
    if result.returncode:
        raise BuildError(
            f"{compiler[0]} could not build npusim's core. It needs C++20 (g++ 11 or clang++ 14, or newer); "
            f"name such a compiler in CXX. Its output began:\n{result.stderr[:4000]}"
        )


def _digest(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def is_whole(library: Path) -> bool:
    """Loading a library that a full disk or a broken copy has cut short would end the process."""
    try:
        return _digest(library) == library.with_suffix(".sha256").read_bytes()
    except OSError:
        return False


def build() -> Path:
    """Return the compiled core, building it first if the cache lacks it or holds a damaged one."""
    check_torch(torch.__version__)
    library = library_path()
    if is_whole(library):
        return library
    from filelock import FileLock  # only a cold start pays for the import

    # The operating system drops the lock of a killed builder, and the rename hides its half-written file.
    partial = library.with_suffix(f".{os.getpid()}.partial")
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not is_whole(library):
                print(f"npusim: compiling the core into {library.parent} (once, under a minute)", file=sys.stderr)
                _compile(partial)
                library.with_suffix(".sha256").write_bytes(_digest(partial))
                partial.replace(library)
    except OSError as error:
        raise BuildError(
            f"npusim cannot write its cache folder {library.parent} ({error.strerror}). "
            "Set NPUSIM_CACHE_DIR to a folder that you can write."
        ) from None
    return library
