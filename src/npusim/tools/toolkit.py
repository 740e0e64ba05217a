"""What CANN's `set_env.sh` would give a program: variables, version files, link libraries, `acl` and `npu-smi`."""

import os
import platform
import sys
import tempfile
from pathlib import Path

import npusim
from npusim.integration import provided
from npusim.target.installation import cache_dir

# Extensions link against these whether or not they call into them. The linker searches lib64 for all of them.
_LIBRARIES = ("ascendcl", "hccl", "torch_npu")
_FOLDERS = ("include", "opp", "atb/include", "atb/lib")


def _files(release: str) -> dict[str, str]:
    machine = platform.machine()
    return {
        "version.cfg": f"# simulated by npusim\ntoolkit_installed_version=[{release}:{release}]\n",
        f"{machine}-linux/ascend_toolkit_install.info": (
            f"package_name=Ascend-cann-toolkit\nversion={release}\narch={machine}\nos=linux\n"
        ),
        **{f"lib64/lib{name}.a": "!<arch>\n" for name in _LIBRARIES},
    }


def _create(home: Path, release: str) -> None:
    """The rename at the end lets several processes do this at once."""
    home.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
        draft = Path(scratch, "toolkit")
        for name in _FOLDERS:
            (draft / name).mkdir(parents=True)
        for name, text in _files(release).items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text)
        draft.rename(home)


def home(release: str) -> Path:
    folder = cache_dir() / f"toolkit-{npusim.__version__}-{platform.machine()}" / release
    try:
        if not folder.is_dir():
            _create(folder, release)
    except OSError as error:
        if not folder.is_dir():  # most programs never look there, so they still run
            advice = "A program that looks for CANN will fail. Set NPUSIM_CACHE_DIR to a folder that you can write."
            print(f"npusim: cannot write {folder} ({error.strerror}). {advice}", file=sys.stderr)
    return folder


def _prepended(folder: Path, others: list[str]) -> str:
    return os.pathsep.join(dict.fromkeys([str(folder), *others]))


def variables(release: str) -> dict[str, str]:
    toolkit, modules = home(release), os.environ.get("PYTHONPATH")
    return {
        "ASCEND_HOME_PATH": str(toolkit),
        "ASCEND_TOOLKIT_HOME": str(toolkit),
        "ASCEND_OPP_PATH": str(toolkit / "opp"),
        "ATB_HOME_PATH": str(toolkit / "atb"),
        "PYTHONPATH": _prepended(provided.ACL_FOLDER, modules.split(os.pathsep) if modules else []),
        "PATH": _prepended(Path(__file__).with_name("bin"), os.get_exec_path()),
        "NPUSIM_PYTHON": sys.executable,  # for npu-smi
    }
