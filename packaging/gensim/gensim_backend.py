"""A PEP 517 backend that builds gensim from its sdist, whose generated C files do not compile for Python 3.14.

Run as a script, it only checks for a compiler.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

REQUIREMENT = "gensim==4.4.0 --hash=sha256:a3f5b626da5518e79a479140361c663089fe7998df8ba52d56e1ded71ac5bdf5"
# The sdist lacks fastss.pyx. In each of these files, the lines with the keyword depend on that extension.
FASTSS_KEYWORDS = {"setup.py": "fastss", "gensim/similarities/__init__.py": "levenshtein"}


def require_compiler() -> None:
    """Exit with an installation command if a C compiler, a C++ compiler or the Python headers are missing."""
    missing_names = []
    for variable in ("CC", "CXX"):
        command = os.environ.get(variable) or sysconfig.get_config_var(variable) or "cc"
        program = command.split()[0]
        if not shutil.which(program):
            missing_names.append(program)
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing_names.append("Python.h")
    if missing_names:
        remedy = "xcode-select --install" if sys.platform == "darwin" else "apt-get install g++ python3.14-dev"
        sys.exit(
            f"rwmn must compile gensim, and this machine has no {' or '.join(missing_names)}. Install it: {remedy}"
        )


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    from setuptools import build_meta

    require_compiler()
    wheel_directory = os.path.abspath(wheel_directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        source_directory = _download_source(Path(temporary_directory))
        _delete_generated_sources(source_directory)
        _remove_fastss(source_directory)
        os.environ["CFLAGS"] = f"{os.environ.get('CFLAGS', '')} -O3 -g0 -fno-strict-overflow -DNDEBUG"
        with chdir(source_directory):
            return build_meta.build_wheel(wheel_directory)


def _download_source(directory: Path) -> Path:
    """Extract the sdist into `directory`, and return its root. pip applies the user's index and verifies the hash."""
    requirements_path = directory / "requirements.txt"
    requirements_path.write_text(REQUIREMENT)
    flags = ["--quiet", "--no-deps", "--no-binary", "gensim", "--no-build-isolation", "--dest", directory]
    subprocess.run([sys.executable, "-m", "pip", "download", *flags, "--requirement", requirements_path], check=True)
    with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
        archive.extractall(directory)
    return next(directory.glob("gensim-*/"))


def _delete_generated_sources(source_directory: Path) -> None:
    """Delete the C and C++ files that Cython generated, so that the installed Cython regenerates them."""
    for cython_path in source_directory.rglob("*.pyx"):
        for suffix in (".c", ".cpp"):
            cython_path.with_suffix(suffix).unlink(missing_ok=True)


def _remove_fastss(source_directory: Path) -> None:
    for relative_path, keyword in FASTSS_KEYWORDS.items():
        path = source_directory / relative_path
        lines = path.read_text("utf-8").splitlines(keepends=True)
        path.write_text("".join(line for line in lines if keyword not in line), "utf-8")


if __name__ == "__main__":
    require_compiler()
