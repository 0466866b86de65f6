"""Where `module:attribute` from the command line leads, told without importing it."""

from pathlib import Path

from stepwire.errors import ConfigurationError


def split_spec(spec: str, *, example: str) -> tuple[str, str]:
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
