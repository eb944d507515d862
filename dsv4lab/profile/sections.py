"""A section of a profile, and the marks that tell the workbench how to treat a setting.

A mark stands on the field's type, so no list of keys has to be kept in step:

    class EchoSettings(ExperimentSettings):
        section = "echo"

        lengths: Prompts[Lengths] = []    # the preflight compares these with max-model-len
        notes: Neutral[Text] = ""         # a run goes on when this changes
"""

import enum
import types
from collections.abc import Iterator
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
)

import pydantic
from pydantic import field_validator, model_validator

from dsv4lab.base.files import Json

if TYPE_CHECKING:
    from dsv4lab.profile.schema import Profile

ANY_NAME = "*"  # in a key's path, a name that the user chooses
KeyPath = tuple[str, ...]


class Mark(enum.Enum):
    NEUTRAL = "it cannot change a result, as a folder or a timeout cannot"
    PATH = "a path, which starts from the folder of the profile's file"
    PATHS = "a list of such paths"
    PROMPTS = "lengths of prompts"
    RECALLED = "lengths that a model must recall from, which the canary cuts to its own"
    CHANGES = "settings for another server, as --set takes them"
    ARMS = "named changes, whose servers are measured side by side in one run"
    NULL_REMOVES = "a mapping, from which null takes an entry that another profile gave"
    BUNDLED = "a bundle carries the files that it names"
    LOCAL = "it means nothing on another machine, so a bundle leaves it out"


T = TypeVar("T")
Neutral = Annotated[T, Mark.NEUTRAL]
Prompts = Annotated[T, Mark.PROMPTS]
Recalled = Annotated[T, Mark.RECALLED]
NullRemoves = Annotated[T, Mark.NULL_REMOVES]
Bundled = Annotated[T, Mark.BUNDLED]
Local = Annotated[T, Mark.LOCAL]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, protected_namespaces=(), defer_build=True
    )

    @classmethod
    def marked(cls, mark: Mark) -> set[str]:
        """The names of this section's own settings that have the mark."""
        return {name for name, field in cls.model_fields.items() if mark in field.metadata}

    @field_validator("*", mode="before")
    @classmethod
    def _choices_in_any_case(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if get_origin(annotation) is Literal and isinstance(value, str):
            return value.lower().replace("-", "_")
        return value

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kept = {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}
        for key in cls.marked(Mark.NULL_REMOVES):
            if isinstance(kept.get(key), dict):
                kept[key] = {k: v for k, v in kept[key].items() if v is not None}
        return kept


class ExperimentSettings(Section):
    """A section that an experiment brings. `section` is its name in a profile."""

    section: ClassVar[str]

    @classmethod
    def of(cls, profile: "Profile") -> Self:
        """This section of a profile."""
        return cast(Self, getattr(profile, cls.section))

    @classmethod
    def as_field(cls) -> tuple[Any, Any]:
        """The section's type and default in a profile."""
        return cls, pydantic.Field(default_factory=cls)

    @classmethod
    def variables(cls, data: Json) -> dict[str, str]:
        """The environment variables that set one of its keys, given the profile's raw data."""
        return {}

    @classmethod
    def prepare(cls, data: Json) -> Json:
        """A whole profile's raw data, with the settings that follow from this section."""
        return data

    @classmethod
    def check(cls, profile: "Profile") -> None:
        """Raise ValueError if the section does not go with the rest of the profile."""

    @classmethod
    def for_the_canary(cls, profile: "Profile", longest: int) -> Json:
        """The changes for a model that calls no tools, and recalls only `longest` tokens."""
        changes = {}
        for name in cls.marked(Mark.RECALLED):
            lengths = getattr(cls.of(profile), name)
            changes[f"{cls.section}.{name}"] = [min(length, longest) for length in lengths]
        return changes


def walk(kind: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each key's path under a type, once with each of its marks, sections and mappings."""
    origin = get_origin(kind)
    inner = get_args(kind)
    if origin is Annotated:
        marks = [each for each in inner[1:] if isinstance(each, Mark)]
        for mark in marks:
            yield path, mark
        if Mark.PATHS not in marks:  # or each path of the list would count as a setting
            yield from walk(inner[0], path)
    elif origin in (Union, types.UnionType, list):
        for each in inner:
            yield from walk(each, path)
    elif origin is dict:
        yield path, dict
        yield from walk(inner[1], (*path, ANY_NAME))
    elif isinstance(kind, type) and issubclass(kind, Section):
        yield path, kind
        for name, field in kind.model_fields.items():
            yield from walk(field.rebuild_annotation(), (*path, name))
