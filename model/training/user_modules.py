"""The user's source files that a model's file imports, directly or through other modules."""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[2]
LIBRARY_DIRECTORIES = (PROJECT_ROOT / "model", PROJECT_ROOT / "pipeline", Path(sysconfig.get_path("stdlib")).resolve())


def is_user_file(path: Path) -> bool:
    """Return True unless `path` belongs to rwmn, the standard library or an installed package."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return path.is_file() and not is_installed and not any(map(path.is_relative_to, LIBRARY_DIRECTORIES))


def get_loaded_user_modules() -> dict[str, Path]:
    """Return the file of each of the user's modules in `sys.modules`, by module name."""
    # `vars` does not trigger the `__getattr__` of lazily loaded modules.
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    paths = {name: Path(file) for name, file in files.items() if isinstance(file, str) and "site-packages" not in file}
    return {name: path.resolve() for name, path in paths.items() if is_user_file(path.resolve())}


def find_imported_files(roots: Iterable[Path]) -> set[Path]:
    """Return `roots` and the user's files that they import, including imports inside functions. No code is run."""
    files = set(roots)
    pending = list(files)
    while pending:
        imported = set(filter(is_user_file, _resolve_imports(pending.pop()))) - files
        files |= imported
        pending.extend(imported)
    return files


def _resolve_imports(file: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # an extension module, or a file whose import will report the error
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _resolve_module(alias.name, None)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            search_path = [str(file.parents[node.level - 1])] if node.level else None
            for alias in node.names:  # each may be a submodule
                yield from _resolve_module(f"{node.module}.{alias.name}" if node.module else alias.name, search_path)


def _resolve_module(dotted_name: str, search_path: list[str] | None) -> Iterator[Path]:
    """Yield the file of each package and module in `dotted_name`. A `search_path` of None means an absolute import."""
    for name in dotted_name.split("."):
        spec = None
        with suppress(ValueError):  # a loaded module without a spec, such as `__main__`
            spec = importlib.util.find_spec(name) if search_path is None else PathFinder.find_spec(name, search_path)
        if spec is None:
            return
        if spec.has_location and spec.origin:
            yield Path(spec.origin).resolve()
        search_path = list(spec.submodule_search_locations or ())
