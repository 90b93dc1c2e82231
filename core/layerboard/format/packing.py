"""What every format version is made of: compressed JSON, and checks of what comes back from it."""

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from layerboard.format.records import LONGEST_RECORD

T = TypeVar("T")


def pack(value: object) -> bytes:
    text = json.dumps(value, separators=(",", ":"), default=vars).encode()
    # zlib's default tables take 256 KB and most of the time, however short the text.
    window_bits = min(max(len(text).bit_length(), 9), 13)
    packer = zlib.compressobj(wbits=window_bits, memLevel=window_bits - 7)
    return packer.compress(text) + packer.flush()


def unpack(packed: bytes) -> Any:
    return json.loads(zlib.decompressobj().decompress(packed, LONGEST_RECORD))


def build(record_type: type[T], stored: Mapping[str, Any]) -> T:
    """A dataclass from its stored fields. Those that a later release has added are left out."""
    annotation: Any = record_type
    hints = _hints(annotation)
    known = {name: value for name, value in stored.items() if name in hints}
    record = record_type(**{name: _nested(hints[name], value) for name, value in known.items()})
    if not _fits(annotation)(record):
        raise TypeError(f"a field of its {record_type.__name__} has the wrong type")
    return record


_hints = cache(get_type_hints)


def _nested(annotation: Any, value: Any) -> Any:
    """A field's value, with dataclasses where JSON had objects for them."""
    if isinstance(value, dict) and is_dataclass(annotation):
        return build(annotation, value)  # type: ignore[arg-type]
    if isinstance(value, list) and get_origin(annotation) is list:
        return [_nested(get_args(annotation)[0], each) for each in value]
    return value


@cache
def _fits(annotation: Any) -> Callable[[Any], bool]:
    """A test of whether a value from JSON is what an annotation says."""
    if isinstance(annotation, type) and is_dataclass(annotation):
        tests = [(name, _fits(hint)) for name, hint in get_type_hints(annotation).items()]
        return lambda value: (
            isinstance(value, annotation)
            and all(fits(getattr(value, name)) for name, fits in tests)
        )
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (list, tuple):
        return lambda value: isinstance(value, origin) and all(map(_fits(parts[0]), value))
    if origin is dict:
        return lambda value: isinstance(value, dict) and all(map(_fits(parts[1]), value.values()))
    if origin is UnionType:
        return lambda value: any(_fits(part)(value) for part in parts)
    if annotation in (int, float):
        # JSON's integers have no bound, and NumPy's have.
        return lambda value: (
            abs(value) < 2**63 if isinstance(value, int) else type(value) is annotation
        )
    return lambda value: isinstance(value, annotation)
