"""Loads a user's model class, from `FILE.py:Class` or from the class object, and identifies its code by digest."""

import importlib
import inspect
import os
import sys
import traceback
import uuid
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from model.base import Model
from model.registry import MODELS
from model.training.user_modules import find_imported_files, get_loaded_user_modules, is_user_file
from pipeline.errors import RwmnError, describe_error
from pipeline.runtime.digests import hash_file

type ModelSpec = str | type[Model]  # a name in the registry, `FILE.py:Class`, or a class
type ModelSpecs = ModelSpec | Sequence[ModelSpec] | None


@dataclass(frozen=True)
class CustomModel:
    """A subclass of `Model` that is not in the registry."""

    model_class: type[Model]
    file: Path  # need not exist, for a class defined in a notebook
    code_digest: str  # of the file
    import_digests: dict[str, str]  # of the user's files that it imports, by path relative to its directory

    @property
    def name(self) -> str:
        return f"{self.file.name}:{self.model_class.__name__}"

    def find_changed_files(self, code_digest: str, import_digests: dict[str, str] | None) -> list[Path]:
        """Return the files that differ from a run's digests. `import_digests` is None if the run stored none."""
        changed_files = []
        if self.file.is_file() and self.code_digest != code_digest:
            changed_files.append(self.file)
        if import_digests is not None:
            for relative_path, digest in self.import_digests.items():
                if digest not in import_digests.values():
                    changed_files.append((self.file.parent / relative_path).resolve())
        return changed_files


@dataclass(frozen=True)
class LoadedFile:
    """A model file that has been executed."""

    module: ModuleType
    digests: dict[Path, str]  # of the file and of the user's files that it imports, when it was run
    host_modules: frozenset[str]  # the user's modules that were loaded before it

    def is_current(self) -> bool:
        return all(path.is_file() and hash_file(path) == digest for path, digest in self.digests.items())


_loaded_files: dict[Path, LoadedFile] = {}  # in the order in which they were run


def load_custom_model(spec: ModelSpec | None) -> CustomModel | None:
    """Return the model of `spec`, or None if it is empty or in the registry. A file is executed, as by an import."""
    if not spec or (isinstance(spec, str) and spec in MODELS):
        return None
    model_class = _import_class(spec) if isinstance(spec, str) else spec
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        raise RwmnError(f"--model {spec}: expected a subclass of model.base.Model.")
    file = Path(getattr(inspect.getmodule(model_class), "__file__", None) or "python")
    code_digest = hash_file(file) if file.is_file() else _get_class_id(model_class)  # type: ignore[arg-type]
    if isinstance(spec, str):
        digests = _loaded_files[_resolve_file(spec)].digests
    else:
        digests = _hash_sources(_get_source_files(model_class))
    imported_files = sorted(digests.keys() - {file.resolve()})
    import_digests = {os.path.relpath(path, file.parent): digests[path] for path in imported_files}
    return CustomModel(model_class, file, code_digest, import_digests)


def find_custom_model(stored_name: str, specs: ModelSpecs, run_directory: Path) -> CustomModel:
    """Return the model among `specs` that has the class name of `stored_name`, preferring the same file name.

    `stored_name` comes from run.json and is never imported, so that loading a run cannot execute code.
    """
    spec_list = [specs] if isinstance(specs, str | type) else specs
    class_name = stored_name.rpartition(":")[2]
    candidates = filter(None, map(load_custom_model, spec_list or ()))
    matches = [candidate for candidate in candidates if candidate.model_class.__name__ == class_name]
    if not matches:
        raise RwmnError(
            f"{run_directory} is a run of a custom model, and contains no code. "
            f"Name it again: --model PATH/TO/{stored_name}"
        )
    return max(matches, key=lambda match: match.name == stored_name)


@contextmanager
def wrap_errors(file: Path | None) -> Iterator[None]:
    """Convert any exception to a `RwmnError` with its line number in the user's `file`, unless `file` is None."""
    try:
        yield
    except Exception as error:
        if file is None or isinstance(error, RwmnError):
            raise
        frames = traceback.walk_tb(error.__traceback__)
        line_numbers = [line_number for frame, line_number in frames if frame.f_code.co_filename == str(file)]
        location = f"{file}, line {line_numbers[-1]}" if line_numbers else str(file)
        raise RwmnError(f"{location}: {describe_error(error)}") from error


def _resolve_file(spec: str) -> Path:
    file_name, _, class_name = spec.rpartition(":")
    if not (file_name and class_name):
        raise RwmnError(f"--model {spec}: expected FILE.py:Class, or one of {', '.join(MODELS)}")
    file = Path(file_name).expanduser().resolve()
    if not file.is_file():
        raise RwmnError(f"--model {spec}: there is no file {file}")
    return file


def _import_class(spec: str) -> object:
    """Return the attribute that `FILE.py:Class` names. The file is executed again if it or its imports have changed."""
    file = _resolve_file(spec)
    # Running another model's file has unloaded this one's imports.
    is_latest = file == next(reversed(_loaded_files), None)
    if not (is_latest and _loaded_files[file].is_current()):
        loaded_file = _run_file(file)
        _loaded_files.pop(file, None)  # so that the new entry is the last
        _loaded_files[file] = loaded_file
    module = _loaded_files[file].module
    class_name = spec.rpartition(":")[2]
    if not hasattr(module, class_name):
        raise RwmnError(f"--model {spec}: {file} has no class {class_name}")
    return getattr(module, class_name)


def _run_file(file: Path) -> LoadedFile:
    """Run the file under a unique module name, so that a model.py does not replace this package."""
    _unload_imports()
    module = ModuleType(f"rwmn_custom_{uuid.uuid4().hex}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    _add_search_directory(file.parent)
    previous_modules = get_loaded_user_modules()
    with wrap_errors(file):
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    # `importlib.import_module` may have loaded files that no import statement names.
    new_files = [path for name, path in get_loaded_user_modules().items() if name not in previous_modules]
    local_files = [path for path in new_files if path.is_relative_to(file.parent)]
    return LoadedFile(module, _hash_sources([file, *local_files]), frozenset(previous_modules))


def _unload_imports() -> None:
    """Remove the modules that model files imported: they may be outdated, or shadow another model's modules."""
    for name, path in get_loaded_user_modules().items():
        if any(path in loaded.digests and name not in loaded.host_modules for loaded in _loaded_files.values()):
            del sys.modules[name]
    importlib.invalidate_caches()


def _add_search_directory(directory: Path) -> None:
    """Add `directory` to `sys.path`: after the libraries, so that it shadows none, and before other models'."""
    model_directories = {str(file.parent) for file in _loaded_files}
    trailing_count = sum(1 for _ in takewhile(model_directories.__contains__, reversed(sys.path)))
    sys.path.insert(len(sys.path) - trailing_count, str(directory))


def _get_source_files(model_class: type) -> list[Path]:
    """Return the user's files that define `model_class` and its base classes."""
    files = (getattr(inspect.getmodule(base), "__file__", None) for base in model_class.__mro__)
    return list(filter(is_user_file, (Path(file).resolve() for file in files if file)))


def _hash_sources(roots: Iterable[Path]) -> dict[Path, str]:
    return {path: hash_file(path) for path in find_imported_files(roots)}


@cache
def _get_class_id(model_class: Hashable) -> str:
    """Return a random substitute for the digest of a class without a source file. Redefining the class changes it."""
    return uuid.uuid4().hex
