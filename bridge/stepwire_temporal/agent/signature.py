"""A Python function as a model sees it: a description, a JSON schema, and arguments to check."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from stepwire.errors import ConfigurationError, InvalidInput
from stepwire.failures import report_failure
from stepwire.wire.message import json_text

_MOST_PROBLEMS_LISTED = 10


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats its field's name, and costs tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_of(model: type[pydantic.BaseModel]) -> dict[str, Any]:
    """The JSON schema of a tool whose arguments are the fields of `model`."""
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    del schema["title"]
    return schema


def read_arguments(model: type[pydantic.BaseModel], arguments: Any) -> pydantic.BaseModel:
    """Check and convert a call's arguments. `InvalidInput` tells the caller what is wrong."""
    try:
        return model.model_validate_json(json.dumps(arguments))
    except pydantic.ValidationError as error:
        problems = [
            f"{'.'.join(map(str, problem['loc'])) or 'arguments'}: {problem['msg']}"
            for problem in error.errors()[:_MOST_PROBLEMS_LISTED]
        ]
        raise InvalidInput(f"Invalid arguments. {'; '.join(problems)}") from None
    except Exception as error:  # a validator of the tool's own tripped over these arguments
        text = report_failure(error, what="A check of a tool's arguments")
        raise InvalidInput(f"Invalid arguments. {text}") from None


class ToolSignature:
    """Read from type hints and the docstring. Parameters of the type `injected` stay hidden."""

    def __init__(self, function: Callable[..., Any], injected: type) -> None:
        self._signature = inspect.signature(function)
        self._injected: list[str] = []
        # Fields go by position: pydantic reserves names like `json`, `_id` and `model_config`.
        self._name_of_field: dict[str, str] = {}
        self.description, notes = _read_docstring(function)
        fields: dict[str, Any] = {}
        for name, parameter in self._signature.parameters.items():
            hint = _hint(function, parameter)
            if _mentions(hint, injected):
                self._injected.append(name)
                continue
            field = f"field_{len(fields)}"
            self._name_of_field[field] = name
            fields[field] = _field(parameter, hint, notes.get(name))
        try:
            self._model: type[pydantic.BaseModel] = pydantic.create_model(
                "Arguments", __config__=pydantic.ConfigDict(extra="forbid"), **fields
            )
            self.schema = schema_of(self._model)
        except pydantic.PydanticUserError as error:
            reason = error.message.split(". ")[0]
            raise ConfigurationError(f"a parameter's type has no JSON form. {reason}.") from None

    def bind(self, arguments: Any, injected: object) -> inspect.BoundArguments:
        """The function's arguments, checked and converted from a model's."""
        checked = read_arguments(self._model, arguments)
        bound = self._signature.bind_partial()
        bound.arguments.update(dict.fromkeys(self._injected, injected))
        bound.arguments.update({self._name_of_field[field]: value for field, value in checked})
        return bound

    def normalize(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Valid arguments as the function gets them: `"no"` for a `bool` becomes `false`.

        An argument stays as it is if its new form would be read as yet another value.
        """
        read = self._model.model_validate_json
        checked = read(json.dumps(arguments))
        for field, name in self._name_of_field.items():
            with suppress(Exception):  # the tool's own validators and serializers may raise
                written = checked.model_dump(
                    mode="json", include={field}, by_alias=True, exclude_unset=True, warnings=False
                )
                if name in written:
                    reread = read(json_text(arguments | written))
                    if getattr(reread, field) == getattr(checked, field):
                        arguments = arguments | written
        return arguments


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str | None]]:
    text = inspect.getdoc(function) or ""
    docstring = docstring_parser.parse(text)
    notes = {note.arg_name: note.description for note in docstring.params}
    if not notes:
        return text, notes
    docstring.meta = [entry for entry in docstring.meta if entry not in docstring.params]
    return docstring_parser.compose(docstring).strip(), notes


def _hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise ConfigurationError(f"a model cannot fill in {parameter}. Name each parameter.")
    if parameter.annotation is parameter.empty:
        raise ConfigurationError(f"the parameter {parameter.name!r} needs a type hint.")
    # One at a time, so that the error names the parameter and the return type is never needed.
    holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
    names = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return get_type_hints(holder, names, {}, include_extras=True)["hint"]
    except NameError as error:
        raise ConfigurationError(
            f"the type of {parameter.name!r} cannot be resolved ({error}). "
            "Define or import it at the top level of the module, before the tool."
        ) from None


def _mentions(hint: Any, wanted: type) -> bool:
    if get_origin(hint) in (Annotated, Union, UnionType):
        return any(_mentions(part, wanted) for part in get_args(hint))
    return hint is wanted


def _field(parameter: inspect.Parameter, hint: Any, note: str | None) -> tuple[Any, Any]:
    default = ... if parameter.default is parameter.empty else parameter.default
    own = (default, *getattr(hint, "__metadata__", ()))
    if any(isinstance(entry, FieldInfo) and entry.description for entry in own):
        note = None
    elif note is None:
        note = next((entry for entry in own[1:] if isinstance(entry, str)), None)
    named = Annotated[hint, pydantic.Field(alias=parameter.name)]
    return (Annotated[named, pydantic.Field(description=note)] if note else named), default
