"""Typed values to and from JSON. Each saved field declares its own serialized name."""

import json
from typing import Any

import msgspec

type JsonObject = dict[str, Any]


def to_json_object(value: object) -> JsonObject:
    """Return the Struct or mapping `value` as built-in types. NumPy scalars become numbers."""
    return msgspec.to_builtins(value, enc_hook=lambda scalar: scalar.item())


def encode_json(value: object, indent: int | None = None) -> str:
    """Return `value` as JSON text. A NaN or an infinity raises ValueError."""
    return json.dumps(to_json_object(value), indent=indent, allow_nan=False)
