"""An app's default name, such as `support/app:agent`: its project, its file and its variable.

The name comes from the file on disk, not from `__name__`, so it is the same however the file is
loaded. Where two readings are possible, the one that keeps apps apart wins: one app with two names
is refused with a message, but two apps with one name would answer each other's users.
"""

import inspect
import re
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from types import FrameType, ModuleType, SimpleNamespace
from typing import Annotated, Any

from pydantic import Field

from stepwire_temporal.locating import locate, split_spec

AppName = Annotated[
    str,
    Field(pattern=r"^\S(.*\S)?$", max_length=200, description="one line of 1 to 200 characters"),
]

OUR_PACKAGES = ("stepwire", "stepwire_temporal")

_INSTALLED = {"site-packages", "dist-packages"}
# Folders that any app may be in.
_COMMON = re.compile(
    r"agents?|apps?|backend|code|home|lib|local|opt|releases|src|srv|tmp|usr|var|workspace|www|\d+"
)
# The parts of a folder's name that change from one release to the next.
_RELEASE = re.compile(
    r"""(?<![^\W_]) (
        [0-9a-f]{8} (-[0-9a-f]{4}){3} -[0-9a-f]{12}                 # a UUID
        | (?=[a-f]*\d) [0-9a-f]{7,}                                 # a commit
        | (\d{4}-\d\d-\d\d | \d{6}) [\dtz_.:-]*                     # a date or a time
        | (v\d+ | v?\d+(\.\d+)+) (-?(a|b|rc)\d+)?                   # a version
        | (release|build|deploy|version|rev) (s | [-_.]?\d+ | [-_.][a-z])? | r\d+
        | blue | green | old | new | current | previous | next | latest
    ) (?![^\W_])""",
    re.VERBOSE,
)


def name_where_made(app: object) -> Callable[[], str]:
    """Call this while `app` is being made. Its result gives the name, once a variable holds it."""
    frame = _defining_frame()
    scope, function = frame.f_globals, frame.f_code.co_name

    def name() -> str:
        variable = _variable_in(scope, app) if function == "<module>" else function
        return _name_in_file(scope.get("__file__"), variable)

    return name


def name_where_held(graph: object) -> str | None:
    """The name of something that we did not see made, by the first module to have it."""
    # A module moves to the end of `sys.modules` when its import ends, so it follows those that it
    # imported from. That leaves out the modules that are still running.
    running = [frame.f_globals for frame in _frames() if frame.f_code.co_name == "<module>"]
    running.append(vars(sys.modules["__main__"]))
    scopes = [
        object.__getattribute__(module, "__dict__")  # `vars` would set off a lazy module's import
        for module in list(sys.modules.values())
        if issubclass(type(module), ModuleType)
    ]
    finished = [scope for scope in scopes if not any(scope is other for other in running)]
    for scope in [*finished, *running]:
        for variable, value in list(scope.items()):
            if value is graph:
                return _name_in_file(scope.get("__file__"), variable)
    return None


def name_in_spec(spec: str) -> str:
    """The name of what `module:attribute` leads to, told without importing it."""
    location, attribute = split_spec(spec, example="app:agent")
    roots, module, _ = locate(location)
    paths = (root.joinpath(*module.split(".")) for root in [*roots, *map(Path, sys.path)])
    files = (file for path in paths for file in (path / "__init__.py", path.with_suffix(".py")))
    file = next(filter(Path.is_file, files), None)
    return _name_in_file(file, attribute) if file else f"{module}:{attribute}"


def name_in_module(module: str, variable: str) -> str:
    return _name_in_file(getattr(sys.modules.get(module), "__file__", None), variable)


def _name_in_file(file: str | Path | None, variable: str | None) -> str:
    place = _place(Path(file).resolve()) if file else "main"
    return f"{place}:{variable}" if variable else place


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _defining_frame() -> FrameType:
    """A function with parameters can make many apps, so it is its caller that defines one."""
    found = None
    for frame in _frames():
        code, package = frame.f_code, frame.f_globals.get("__name__", "").partition(".")[0]
        if code.co_name != "<module>" and package in (*OUR_PACKAGES, "dataclasses", "functools"):
            continue
        is_standard = package in sys.stdlib_module_names and package != "__main__"
        if found and (is_standard or (_is_installed(frame) and not _is_installed(found))):
            break  # a framework or an event loop called the user's code
        found = frame
        has_parameters = code.co_argcount or code.co_kwonlyargcount
        is_function = code.co_flags & inspect.CO_OPTIMIZED  # not a class's body
        is_variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        if code.co_name == "<module>" or (is_function and not (has_parameters or is_variadic)):
            break
    return found or frame


def _is_installed(frame: FrameType) -> bool:
    return not _INSTALLED.isdisjoint(Path(frame.f_globals.get("__file__") or "").parts)


def _variable_in(scope: Mapping[str, Any], app: object) -> str | None:
    """The first variable that holds `app`, or else the first that has it as a member."""
    variables = [item for item in scope.items() if not item[0].startswith("__")]
    for variable, value in variables:
        if value is app:
            return variable
    for variable, value in variables:
        if type(value) in (type, SimpleNamespace):
            value = dict(vars(value))
        if type(value) in (dict, list, tuple):
            for key, member in value.items() if type(value) is dict else enumerate(value):
                if member is app:
                    return f"{variable}.{key}"
    return None


@cache
def _place(file: Path) -> str:
    """The file's path from the top of its package, after the name of what that is in."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    installed = next((folder for folder in file.parents if folder.name in _INSTALLED), None)
    parts = file.relative_to(installed or root).with_suffix("").parts
    if installed:
        project = _words(metadata.packages_distributions().get(parts[0], [""])[0])
    else:
        names = (_project_name(folder) or _folder_name(folder) for folder in (root, *root.parents))
        project = next(filter(None, names), "")
    prefix = [project] if project and project != _words(parts[0]) else []
    return "/".join([*prefix, *(part for part in parts if part != "__init__")])


def _project_name(folder: Path) -> str:
    with suppress(OSError, ValueError, KeyError):
        text = (folder / "pyproject.toml").read_text(encoding="utf-8-sig")
        return _words(tomllib.loads(text)["project"]["name"])
    return ""


def _folder_name(folder: Path) -> str:
    if folder.parent.name == "releases" and re.search(r"\d|^.$", folder.name):
        return ""
    return _words(_RELEASE.sub("", folder.name.lower()))


def _words(name: str) -> str:
    """`name` in one spelling, or nothing if it could be any app's."""
    words = re.findall(r"[^\W_]+", name.lower())
    return "" if all(map(_COMMON.fullmatch, words)) else "-".join(words)
