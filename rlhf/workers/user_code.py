"""A user's own code: loads it from `file.py:name` or `package.module:name`, and reads how it wants to be called."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from inspect import Parameter
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from rlhf.errors import UserError

T = TypeVar("T")

_sources: dict[Path, bytes] = {}
"""The user's files as they were when the command began."""


def load_module(location: str, key: str) -> ModuleType:
    """`location` is `file.py` or `package.module`."""
    try:
        if location.endswith(".py"):
            return _import_file(Path(location))
        _search_too(Path.cwd())  # `python -m rlhf` searches it and the `rlhf` script does not. They are one program.
        return importlib.import_module(location)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
        raise UserError(f"{key}: importing {location} failed with {type(error).__name__}: {error}{place}") from error


def load_object(path: str, key: str) -> Any:
    """`key` is the config key that holds `path`, for the messages. The config has checked its form."""
    location, _, name = path.rpartition(":")
    module = load_module(location, key)
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        known = ", ".join(public_definitions(module)) or "nothing"
        raise UserError(f"{key}: {location} has no `{name}`. It defines: {known}.") from None


def public_definitions(module: ModuleType) -> dict[str, Any]:
    """In the order of its file, and without what it imports."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if getattr(value, "__module__", None) == module.__name__}


@contextmanager
def holding_files(files: Iterable[Path]) -> Iterator[None]:
    """Keeps an edit out of a command that has begun: out of a study's later runs, and of a worker that starts anew."""
    added = {file.resolve() for file in files if os.access(file, os.R_OK)} - set(_sources)
    _sources.update({file: file.read_bytes() for file in added})
    try:
        yield
    finally:
        for file in added:
            del _sources[file]


def read_source(file: Path) -> bytes:
    return _sources.get(file.resolve()) or file.read_bytes()


def for_worker(load: Callable[[], T]) -> Callable[[], T]:
    """`load` in a form that can be sent to a worker process, with the held files. It may hold closures."""
    return functools.partial(_load_in_worker, dict(_sources), cloudpickle.dumps(load))


def _load_in_worker(sources: dict[Path, bytes], pickled_load: bytes) -> Any:
    _sources.update(sources)
    return cloudpickle.loads(pickled_load)()


def import_extra(module: str, key: str, install: str) -> ModuleType:
    """A library that only some runs need. `install` is the command that adds it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{key} needs a library that is missing ({error}). In rlhf's folder, run: {install}") from None


class Signature:
    def __init__(self, function: Callable[..., object]) -> None:
        try:
            signature = inspect.signature(function)
        except ValueError:  # Compiled code may have no signature.
            signature = inspect.Signature([Parameter("kwargs", Parameter.VAR_KEYWORD)])
        parameters = signature.parameters.values()
        named = [one for one in parameters if one.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)]

        self.names = [one.name for one in named]
        self.required = [one.name for one in named if one.default is Parameter.empty]
        self.takes_any_keyword = any(one.kind is Parameter.VAR_KEYWORD for one in parameters)
        self.returns_a_function = "Callable" in str(signature.return_annotation)
        # As text, since `from __future__ import annotations` leaves them so, and they may name what is not imported.
        self.annotations = {one.name: str(one.annotation) for one in named if one.annotation is not Parameter.empty}

    def takes(self, name: str) -> bool:
        return self.takes_any_keyword or name in self.names


def strings_in(function: Callable[..., object]) -> set[str]:
    """The string constants of its body: `kwargs["trainer_state"]` names a keyword just as a parameter does."""
    if isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    routine = function if inspect.isroutine(function) else type(function).__call__
    constants = [getattr(routine, "__code__", None)]
    for constant in constants:
        if isinstance(constant, CodeType):
            constants.extend(constant.co_consts)
    return {constant for constant in constants if isinstance(constant, str)}


def _import_file(file: Path) -> ModuleType:
    file = file.expanduser().resolve()
    source = read_source(file)
    # Named for its place and content: a `math.py` hides nothing, and a file edited between two runs is read afresh.
    name = "rlhf_user_" + hashlib.sha256(bytes(file) + source).hexdigest()[:16]
    if name in sys.modules:
        return sys.modules[name]
    _search_too(file.parent)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    module.__package__ = _package_of(file.parent)
    try:
        exec(compile(source, file, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _package_of(folder: Path) -> str:
    """The name from which relative imports in `folder` start. Nothing is imported until one of them runs."""
    root = folder
    while (root / "__init__.py").is_file() and "." not in root.name and root != root.parent:
        root = root.parent
    parts = folder.relative_to(root).parts

    if parts:
        _search_too(root)
        spec = importlib.util.find_spec(parts[0])
        if spec and spec.origin and Path(spec.origin).resolve().parent == root / parts[0]:
            return ".".join(parts)
    # The folder is no package, or its name belongs to another, as `datasets` would. So it gets a parent of its own.
    parent = "rlhf_user_folder_" + hashlib.sha256(bytes(root)).hexdigest()[:16]
    sys.modules.setdefault(parent, ModuleType(parent)).__path__ = [str(root)]
    return ".".join([parent, *parts])


def _search_too(folder: Path) -> None:
    # Last, so that a neighbour called `datasets.py` cannot replace the library that the trainer imports later.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
