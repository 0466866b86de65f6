"""Which app is this? Its default name, such as `support/app:agent`, and its fingerprint.

The name has the app's project, file and variable. It comes from the file on disk, not from
`__name__`, so it is the same however the file is loaded. The fingerprint settles what names cannot:
that two names are one app, or that one name such as `app:agent` is two.

Where two readings are possible, the one that keeps apps apart wins: one app with two names is
refused with a message, but two apps with one name would answer each other's users.
"""

import hashlib
import inspect
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from statistics import fmean
from types import FrameType, ModuleType, SimpleNamespace
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from stepwire.errors import ConfigurationError

AppName = Annotated[
    str,
    Field(pattern=r"^\S(.*\S)?$", max_length=200, description="one line of 1 to 200 characters"),
]

OUR_PACKAGES = ("stepwire", "stepwire_temporal")

_INSTALLED = {"site-packages", "dist-packages"}
_RELEASE_PARENTS = {"releases", "deploys", "builds", "versions"}
# Folders that only hold an app, and are no part of its name.
_CONTAINER = re.compile(
    r"app|code|home|lib|local|opt|src|srv|tmp|users|usr|var|workspace|www|current|previous|latest|"
    + "|".join(_RELEASE_PARENTS)
)
# Names that tell an app from its neighbours, but that any project may have.
_GENERIC = re.compile(r"agents?|apps?|api|backend|bot|root|server|service|task|worker|\d+")
# The end of a folder's name, if that changes from one release to the next.
_RELEASE = re.compile(
    r"""( (^|[\W_]) (
        [0-9a-f]{8} (-[0-9a-f]{4}){3} -[0-9a-f]{12}                     # a UUID
        | (?=\d*[a-f]) (?=[a-f]*\d) [0-9a-f]{7,}                        # a commit
        | 20\d\d -? [01]\d -? [0-3]\d [\dtz_.:-]*                       # a date or a time
        | (v\d+ | v?\d+(\.\d+)+) (-?(a|b|rc)\d+)?                       # a version
        | (release|build|deploy|version|rev) [-_.]?\d+ | r\d+ | blue | green
    ) )+ $""",
    re.VERBOSE,
)
_SAMPLE_SIZE = 16
_STOP_WORDS = re.compile(
    r"an?|and|are|as|be|do|for|if|in|is|it|not|of|on|or|that|the|to|with|your?"
    r"|agent|answer|assistant|helpful|users?"
)


class Fingerprint(NamedTuple):
    """Hashes of what an app is made of. A given name has none, so all of these are empty."""

    project: str = ""
    digest: str = ""
    """Of all that decides its answers, and of its project."""
    functions: str = ""
    """A sample of the names of its tools, nodes or activities."""
    words: str = ""
    """A sample of the words of its instructions."""

    def resembles(self, other: "Fingerprint") -> bool | None:
        """Whether one could be a later release of the other. None if there is nothing to go by."""
        functions = _shared_part(self.functions, other.functions)
        shares = [s for s in (functions, _shared_part(self.words, other.words)) if s is not None]
        return functions != 0 and fmean(shares) >= 0.5 if shares else None


@dataclass(frozen=True)
class AppIdentity:
    """What a worker is known by, and what its work is marked with."""

    name: str
    fingerprint: Fingerprint = field(default=Fingerprint(), compare=False)

    def matches(self, other: "AppIdentity") -> bool:
        """Whether one's workers may do the other's work."""
        ours, theirs = self.fingerprint, other.fingerprint
        if self.name != other.name:
            return bool(ours.digest) and ours.digest == theirs.digest
        return bool(ours.project) or ours.resembles(theirs) is not False

    def succeeds(self, other: "AppIdentity") -> bool:
        """Whether this may be `other` after both a move and an edit."""
        ours, theirs = self.fingerprint, other.fingerprint
        return ours.project == theirs.project and ours.resembles(theirs) is True

    def without_samples(self) -> "AppIdentity":
        """For work that outlasts many releases, by whose end nothing may be alike."""
        return AppIdentity(self.name, self.fingerprint._replace(functions="", words=""))

    def to_text(self) -> str:
        return "\n".join((self.name, *self.fingerprint)).rstrip()

    @classmethod
    def from_text(cls, text: str) -> Self:
        name, *hashes = text.split("\n")
        return cls(name, Fingerprint(*hashes[: len(Fingerprint._fields)]))


class AppSource:
    """What an app was made from, which gives it a default name and a fingerprint.

    Args:
        value: The user's agent or graph, or else its `module:attribute`, which is not imported.
            The app is named after the first module to have it in a variable.
        instructions: Its system prompt.
        functions: Its tools, or else its nodes, by name.
        settings: Whatever else decides its answers, such as the model's name.
    """

    _made_of: tuple[str, dict[str, object], object] | None = None

    def __init__(
        self,
        value: object,
        *,
        instructions: str = "",
        functions: Mapping[str, object] | None = None,
        settings: object = None,
    ) -> None:
        self._made_of = (instructions, dict(functions or {}), settings)
        self._values = [value]
        self._place = self._find(value)
        if self._place is None:
            frame = _defining_frame()
            self._scope, self._function = frame.f_globals, frame.f_code.co_name

    @classmethod
    def capture(cls, value: object, original: "AppSource | None", **made_of: Any) -> "AppSource":
        """For a constructor to call. A copy that answers as its original does is the same app."""
        source = _NewSource(value, **made_of)
        return original if original and original._made_of == source._made_of else source

    def held_by(self, app: object) -> None:
        """If no variable holds the value, one that holds `app` names it."""
        if self._made_of and len(self._values) == 1:
            self._values.append(app)

    def found_at(self, spec: str) -> None:
        """Tell where it was loaded from, in case no module has it in a variable."""
        self._place = self._place or _place_of_spec(spec)

    @cached_property
    def identity(self) -> AppIdentity:
        """Read it only once the app's module has been run as far as the app's variable."""
        assert self._made_of is not None
        instructions, functions, settings = self._made_of
        file, variable = self._place or self._place_where_made()
        path = Path(file).resolve() if file else None
        project, is_telling, module = _locate_in_project(path) if path else ("", False, "main")
        values = [_describe(each) for each in (settings, *functions.values())]
        # What we cannot see all of is the same only if the code that made it is.
        is_known = isinstance(self, _NewSource) and settings is not None and None not in values
        made_by = None if is_known else (_file_hash(path), variable)
        words = set(re.findall(r"\w+", instructions.lower()))
        fingerprint = Fingerprint(
            _hash(project, 8) if is_telling else "",
            _hash((project, instructions, list(functions), values, made_by), 16),
            _sample(functions),
            _sample(word for word in words if not _STOP_WORDS.fullmatch(word)),
        )
        return AppIdentity(f"{module}:{variable}" if variable else module, fingerprint)

    def __getstate__(self) -> dict[str, Any]:
        return {"identity": self.identity, "_place": (None, None)}

    def _find(self, value: object) -> "_Place | None":
        return _place_of_spec(value) if isinstance(value, str) else _place_where_held(value)

    def _place_where_made(self) -> "_Place":
        file = self._scope.get("__file__")
        if self._function != "<module>":
            return file, self._function
        return file, next(filter(None, (_variable_in(self._scope, v) for v in self._values)), None)


class _NewSource(AppSource):
    """An object of ours, seen while it is being made."""

    def _find(self, value: object) -> None:
        return None  # no module has it yet

    def found_at(self, spec: str) -> None:
        pass  # where it was made is known


class WorkflowSource(AppSource):
    """A workflow of the user's own, which every worker and gateway of its app knows."""

    def __init__(self, workflow: type, name: str, activities: Iterable[object]) -> None:
        self._made_of = ("", {getattr(each, "__name__", ""): None for each in activities}, workflow)
        self._place = getattr(sys.modules.get(workflow.__module__), "__file__", None), name


_Place = tuple[str | Path | None, str | None]
"""A file, and a variable or a function in it."""


def _place_where_held(value: object) -> _Place | None:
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
        for variable, held in list(scope.items()):
            if held is value:
                return scope.get("__file__"), variable
    return None


def _place_of_spec(spec: str) -> _Place:
    location, attribute = split_spec(spec, example="app:agent")
    roots, module, _ = locate(location)
    paths = (root.joinpath(*module.split(".")) for root in [*roots, *map(Path, sys.path)])
    files = (file for path in paths for file in (path / "__init__.py", path.with_suffix(".py")))
    return next(filter(Path.is_file, files), f"{module}.py"), attribute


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
def _locate_in_project(file: Path) -> tuple[str, bool, str]:
    """The file's project, whether that tells it from others, and the path that begins with it."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    installed = next((folder for folder in file.parents if folder.name in _INSTALLED), None)
    parts = file.relative_to(installed or root).with_suffix("").parts
    if installed:
        project = _spelled(metadata.packages_distributions().get(parts[0], [""])[0])
        is_telling = _is_telling(project)
    else:
        project, is_telling = _project_of(root)
    prefix = [project] if project and project != _spelled(parts[0]) else []
    return project, is_telling, "/".join([*prefix, *(p for p in parts if p != "__init__")])


def _project_of(root: Path) -> tuple[str, bool]:
    """The path to `root` from the nearest telling name, and whether there is one."""
    names: list[str] = []
    for folder in (root, *root.parents):
        if _is_telling(declared := _declared_name(folder)):
            return "/".join([declared, *names]), True
        name = _spelled(_RELEASE.sub("", folder.name.lower()))
        is_release = folder.parent.name in _RELEASE_PARENTS and re.search(r"\d|^.$", folder.name)
        if name and not is_release and not _CONTAINER.fullmatch(name):
            names.insert(0, name)
            if _is_telling(name) and folder.parent.name.lower() not in ("home", "users"):
                return "/".join(names), True
    return "/".join(names), False


def _declared_name(folder: Path) -> str:
    with suppress(OSError, ValueError, KeyError):
        text = (folder / "pyproject.toml").read_text(encoding="utf-8-sig")
        return _spelled(tomllib.loads(text)["project"]["name"])
    return ""


def _spelled(name: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", name.lower()))


def _is_telling(name: str) -> bool:
    words = name.split("-") if name else []
    return not all(_GENERIC.fullmatch(word) or _CONTAINER.fullmatch(word) for word in words)


def _describe(value: object) -> str | None:
    """A text that only an equal value has, in any process. None if there is no such text."""
    if inspect.isfunction(value):
        with suppress(ValueError):  # a variable that it closes over has no value yet
            held = [*(cell.cell_contents for cell in value.__closure__ or ()), value.__defaults__]
            code = _file_hash(Path(value.__code__.co_filename)), value.__code__.co_firstlineno
            return _describe((code, held, value.__kwdefaults__))
    return None if "<" in (text := repr(value)) else text


def _file_hash(file: Path | None) -> str:
    with suppress(OSError):
        return _hash(file and file.read_bytes(), 16)
    return str(file)


def _hash(value: object, length: int) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:length]


def _sample(items: Iterable[str]) -> str:
    """The lowest hashes of `items`, so that two sets keep the same ones of those they share."""
    return " ".join(sorted({_hash(item, 5) for item in items})[:_SAMPLE_SIZE])


def _shared_part(*samples: str) -> float | None:
    """How much of the smaller of two sets is in the other, as far as their samples show."""
    hashes = [sample.split() for sample in samples]
    limit = min((each[-1] for each in hashes if len(each) == _SAMPLE_SIZE), default="g")
    first, second = ({item for item in each if item <= limit} for each in hashes)
    return len(first & second) / min(len(first), len(second)) if first and second else None


def split_spec(spec: str, *, example: str) -> tuple[str, str]:
    """The two parts of `module:attribute`."""
    location, _, attribute = spec.strip().rpartition(":")
    if not location or not attribute:
        raise ConfigurationError(f"{spec!r} is not of the form module:attribute, like {example}.")
    return location, attribute


def locate(location: str) -> tuple[list[Path], str, Path | None]:
    """The folders to import from, the module's name, and its file if that is what was given."""
    roots, name, file = [Path.cwd()], location, None
    if location.endswith(".py") or "/" in location:
        file = Path(location.removesuffix(".py") + ".py").expanduser().resolve()
        if not file.is_file():
            raise ConfigurationError(f"There is no file {file}.")
        root = next(parent for parent in file.parents if not (parent / "__init__.py").exists())
        name = ".".join(file.relative_to(root).with_suffix("").parts)
        roots.insert(0, root)
    if name.startswith("."):
        raise ConfigurationError(f"{location!r} is not a module name: drop the leading dot.")
    return roots, name, file
