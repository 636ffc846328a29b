"""Converts between dictionaries and the frozen config dataclasses."""

import contextlib
import dataclasses
import difflib
import math
import types
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

from longseq.errors import SettingError, require, require_choice

T = TypeVar("T")


@contextlib.contextmanager
def prefix_error_key(name: str) -> Iterator[None]:
    """Prefixes the key of a SettingError with the section `name`."""
    try:
        yield
    except SettingError as error:
        raise SettingError(f"{name}.{error.key}", error.message) from None


def get_field_types(cls: type) -> dict[str, type]:
    """Returns each field's type, without `| None` and type parameters."""
    hints = typing.get_type_hints(cls)

    def get_base_type(hint: Any) -> type:
        if isinstance(hint, types.UnionType):
            hint = typing.get_args(hint)[0]
        return typing.get_origin(hint) or hint

    return {field.name: get_base_type(hints[field.name]) for field in dataclasses.fields(cls)}


def require_known_key(key: str, known_keys: Collection[str], owner: str = "") -> None:
    if key in known_keys:
        return
    close_matches = difflib.get_close_matches(key, known_keys, 1, 0.75)
    suggestion = f"; did you mean {close_matches[0]}?" if close_matches else ""
    raise SettingError(key, f"is not a setting{owner and ' of ' + owner}{suggestion}")


def drop_none(values: Mapping[str, Any]) -> dict[str, Any]:
    """Removes the entries whose value is None, which means "use the default"."""
    return {key: value for key, value in values.items() if value is not None}


def get_defaults(instance: Any, names: Collection[str] | None = None) -> dict[str, Any]:
    """Returns the constant defaults of a dataclass's fields, or of those in `names`."""
    return {
        field.name: field.default
        for field in dataclasses.fields(instance)
        if field.default is not dataclasses.MISSING and (names is None or field.name in names)
    }


def select_fields(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of `values` that are fields of the dataclass `cls`."""
    names = {field.name for field in dataclasses.fields(cls)}
    return {key: value for key, value in values.items() if key in names}


def from_dict(cls: type[T], values: Mapping[str, Any]) -> T:
    field_types, arguments = get_field_types(cls), {}
    for key, value in drop_none(values).items():
        require_known_key(key, field_types, getattr(cls, "name", ""))
        field_type = field_types[key]
        if (field_type, type(value)) in ((float, int), (tuple, list)):
            value = field_type(value)
        require(
            isinstance(value, field_type),
            key,
            f"must be of type {field_type.__name__}, got {value!r}",
        )
        require(
            field_type is not float or math.isfinite(value), key, f"must be finite, got {value}"
        )
        arguments[key] = value
    return cls(**arguments)


def from_tagged_dict(classes: Mapping[str, type[T]], tag: str, values: Mapping[str, Any]) -> T:
    """Instantiates `classes[values[tag]]` from the remaining entries of `values`."""
    require_choice(tag, values.get(tag), classes)
    return from_dict(classes[values[tag]], {**values, tag: None})


def to_tagged_dict(settings: Any, tag: str) -> dict[str, Any]:
    """The inverse of `from_tagged_dict`."""
    return {tag: settings.name, **dataclasses.asdict(settings)}


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested mappings into one dictionary with dotted keys."""
    flattened: dict[str, Any] = {}
    for key, value in values.items():
        is_nested = isinstance(value, Mapping)
        flattened |= flatten_dict(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
    return flattened
