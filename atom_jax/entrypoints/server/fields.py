"""How the objects of a request are checked: each field works, is moot, or is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

import pydantic

from atom_jax.checks import refuse_unknown
from atom_jax.entrypoints.server.transport import ApiError, Json

T = TypeVar("T")

# Otherwise each of a million wrong items would get an error of its own.
Items = Annotated[list[T], pydantic.Field(fail_fast=True)]
# One of some models, which its `type` picks. Any other type is refused by name.
Typed = Annotated[T, pydantic.Field(discriminator="type")]


class Unsupported(NamedTuple):
    """A field that is refused, unless its value asks for nothing."""

    remedy: str
    neutral: tuple[Any, ...] = ()


class _FieldError(ValueError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


class Part(pydantic.BaseModel):
    """An object in a request. A null stands for the default, and an unknown field is refused."""

    moot: ClassVar[tuple[str, ...]] = ()  # fields that have no bearing on a reply here
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _own_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        own = {field.alias or name for name, field in cls.model_fields.items()}
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if name not in own and name not in cls.moot:
                cls._check_neutral(name[:100], value, own)
        return {name: value for name, value in given.items() if name in own}

    @classmethod
    def _check_neutral(cls, name: str, value: Any, own: set[str]) -> None:
        try:
            refuse_unknown([name], [*sorted(own), *cls.moot, *cls.unsupported], "field")
        except TypeError as error:
            raise _FieldError(name, str(error)) from None
        if value not in (field := cls.unsupported[name]).neutral:
            raise _FieldError(name, f"{name} is not supported. {field.remedy}")

    @classmethod
    def parse(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except pydantic.ValidationError as error:
            errors = error.errors(include_input=False)
            raise _refusal(max(errors, key=_progress), body) from None


def _progress(error: Mapping[str, Any]) -> tuple[int, bool]:
    """How far a member of a union got. The furthest is the one that the client meant."""
    return len(error["loc"]), error["type"] == "union_tag_invalid"


def _path(location: tuple[Any, ...], body: Any) -> list[str]:
    """The keys and indices in an error's location, without pydantic's names for union members."""
    path, tag = [], None
    for step in location:
        is_key = isinstance(body, dict) and step in body
        is_index = isinstance(body, list) and isinstance(step, int)
        if step == tag:  # `Typed` puts an object's type before its keys
            tag = None
        elif is_key or is_index:
            path.append(str(step))
            body = body[step]
            tag = body.get("type") if isinstance(body, dict) else None
    return path


def _refusal(error: Mapping[str, Any], body: Json) -> ApiError:
    path, context = _path(error["loc"], body), error.get("ctx", {})
    cause, message = context.get("error"), f"{error['msg']}."
    if error["type"] == "missing":
        path.append(str(error["loc"][-1]))
    elif error["type"] == "value_error":
        message = str(cause)
    elif error["type"] == "union_tag_invalid":
        kind, known = context["tag"], context["expected_tags"]
        message = f"The type {kind!r:.60} is not supported. Use one of {known}."
    where = ".".join(path)
    param = ".".join([*path, cause.name]) if isinstance(cause, _FieldError) else where
    return ApiError(f"{where}: {message}" if where else message, param or None)
