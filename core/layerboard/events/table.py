"""layerboard's own records: the table of statistics of each sampled step, and the model's layers.

docs/format.md describes the bytes. Each table names its own rows, so it needs no other record.
"""

import json
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache, cached_property, lru_cache
from types import UnionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from layerboard.events import summaries
from layerboard.events.records import LONGEST_RECORD
from layerboard.layers import Layer
from layerboard.stats.reading import STATISTICS, Array, Reading
from layerboard.stats.units import UNITS

PLUGIN = "layerboard"
FORMAT_VERSION = 1
TABLE_TAG = "layerboard/statistics"
# The final weights have a tag of their own, as a second `fit` samples their step again.
FINAL_TAG = "layerboard/final_statistics"
MODEL_TAG = "layerboard/layers"

KINDS = ("weights", "activations", "gradients", "updates")
DTYPES = ("other", "float32", "float64", "float16", "bfloat16", "float8")
_COUNTS = ("count", "zeros", "nan", "inf")
STORED_ROW = np.dtype(
    [
        *((name, "<i8" if name in _COUNTS else "<f8") for name in STATISTICS),
        ("dtype", "u1"),
        ("replayed", "?"),
        ("sampled", "?"),
    ]
)


class Key(NamedTuple):
    """What a row is about. `tensor` is the part of the tag after the layer, such as `biases`."""

    tag: str
    layer: str
    tensor: str
    kind: str


class Index:
    """The keys of a table's rows, activations first. Tables with the same rows share one."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self.keys = tuple(keys)
        self.tags = tuple(key.tag for key in keys)

    @cached_property
    def rows_of(self) -> dict[str, Array]:
        """The positions of the rows of each kind."""
        kinds = np.array([key.kind for key in self.keys], dtype=object)
        return {kind: np.flatnonzero(kinds == kind) for kind in KINDS}

    @cached_property
    def packed(self) -> bytes:
        return _pack(self.keys)


@dataclass
class Facts:
    """What is known about a sampled step besides its tensors."""

    # Only the weights, after the last update.
    final: bool = False
    learning_rate: float | None = None
    # The latest loss that had been logged, which may be that of the step before.
    loss: float | None = None
    # Whether the gradient rows were read "before" or "after" any clipping.
    clipping: str | None = None
    # The norm of the whole model's gradient, and whether it was read before any clipping.
    gradient_norm: float | None = None
    norm_before_clipping: bool = False
    # The gradient rows never include this scale.
    loss_scale: float | None = None
    # The loss scaler met an overflow, and made no update.
    skipped: bool = False
    # The weight tags of trainable parameters with no gradient, and of those in no optimizer.
    disconnected: list[str] = field(default_factory=list)
    unoptimized: list[str] = field(default_factory=list)
    # The step whose non-finite loss set off this sample.
    non_finite_loss_step: int | None = None
    # Every step before this one was checked for NaN and infinity.
    traced: bool = False


@dataclass
class Table:
    """One sampled step. `rows` has a `STORED_ROW` per key, and `units` a `UNITS` per activation."""

    step: int
    wall_time: float
    index: Index
    rows: Array
    units: Array
    facts: Facts
    # For a table read from a file, the model as it had been described by then.
    model: "Model | None" = None


@dataclass
class Model:
    """What a run says about itself."""

    framework: str = ""
    layers: tuple[Layer, ...] = ()
    ignore: tuple[str, ...] = ()


_Record = TypeVar("_Record", Facts, Model)


def stored_rows(readings: Sequence[Reading], measured: Array) -> Array:
    """The table rows of `readings`, which `measured` holds stacked."""
    rows = np.empty(len(readings), STORED_ROW)
    for name in STATISTICS:
        rows[name] = measured[name]
    # NumPy takes bytes several times faster than a list.
    rows["dtype"] = bytearray([_dtype_code(reading.dtype) for reading in readings])
    rows["replayed"] = bytearray([reading.replayed for reading in readings])
    rows["sampled"] = False
    for at, reading in enumerate(readings):
        if reading.sampled_from:
            rows["sampled"][at] = True
            rows["norm"][at] *= math.sqrt(reading.sampled_from / rows["count"][at])
    return rows


def encode_table(table: Table) -> bytes:
    defaults = vars(Facts())
    facts = {name: value for name, value in vars(table.facts).items() if value != defaults[name]}
    parts = [_pack(facts), table.index.packed, table.rows.tobytes(), table.units.tobytes()]
    return _encode(FINAL_TAG if table.facts.final else TABLE_TAG, "table", parts)


def encode_row(tag: str, row: Array) -> bytes:
    """The statistics that go with one histogram from a bare `Writer`."""
    return _encode(f"{tag}/statistics", "row", [row.tobytes()])


def encode_model(model: Model) -> bytes:
    stored = {**vars(model), "layers": [layer.as_json() for layer in model.layers]}
    return _encode(MODEL_TAG, "model", [_pack(stored)])


class NewerFormatError(ValueError):
    pass


def decode(
    tag: str, content: bytes, parts: Sequence[bytes], step: int, time: float
) -> Table | Model:
    """One of our records. A bare writer's row becomes a table of one, with no layer or kind."""
    version, _, record_type = content.decode().partition(":")
    if int(version) > FORMAT_VERSION:
        raise NewerFormatError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade layerboard"
        )
    if record_type == "model":
        stored = _unpack(parts[0])
        layers = tuple(map(Layer.from_json, stored["layers"]))
        return _checked(Model(stored["framework"], layers, tuple(stored["ignore"])))
    if record_type == "row":
        index, facts = _lone_index(tag.removesuffix("/statistics")), Facts()
        rows, units = parts[0], b""
    else:
        packed_facts, packed_index, rows, units = parts
        known = {each.name for each in fields(Facts)}
        facts = _checked(Facts(**{k: v for k, v in _unpack(packed_facts).items() if k in known}))
        index = _unpack_index(packed_index)
    table = Table(
        step, time, index, np.frombuffer(rows, STORED_ROW), np.frombuffer(units, UNITS), facts
    )
    if len(table.rows) != len(index.keys) or len(table.units) != len(index.rows_of["activations"]):
        raise ValueError("its rows do not match their names")
    return table


def _checked(record: _Record) -> _Record:
    annotation: Any = type(record)
    if not _fits(annotation)(record):
        raise TypeError(f"a field of its {type(record).__name__} has the wrong type")
    return record


@cache
def _fits(annotation: Any) -> Callable[[Any], bool]:
    """A test of whether a value from JSON is what an annotation says."""
    if is_dataclass(annotation):
        tests = [(name, _fits(hint)) for name, hint in get_type_hints(annotation).items()]
        return lambda value: all(fits(getattr(value, name)) for name, fits in tests)
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (list, tuple):
        return lambda value: isinstance(value, origin) and all(map(_fits(parts[0]), value))
    if origin is UnionType:
        return lambda value: any(_fits(part)(value) for part in parts)
    if annotation in (int, float):
        # JSON's integers have no bound, and NumPy's have.
        return lambda value: (
            abs(value) < 2**63 if isinstance(value, int) else type(value) is annotation
        )
    return lambda value: isinstance(value, annotation)


@lru_cache(maxsize=64)
def _dtype_code(name: str) -> int:
    name = "float8" if name.startswith("float8") else name
    return DTYPES.index(name) if name in DTYPES else 0


def _encode(tag: str, record_type: str, parts: list[bytes]) -> bytes:
    return summaries.strings(tag, PLUGIN, parts, f"{FORMAT_VERSION}:{record_type}".encode())


def _pack(value: object) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    # zlib's default tables take 256 KB and most of the time, however short the text.
    window_bits = min(max(len(text).bit_length(), 9), 13)
    packer = zlib.compressobj(wbits=window_bits, memLevel=window_bits - 7)
    return packer.compress(text) + packer.flush()


def _unpack(packed: bytes) -> Any:
    return json.loads(zlib.decompressobj().decompress(packed, LONGEST_RECORD))


@lru_cache(maxsize=16)
def _unpack_index(packed: bytes) -> Index:
    index = Index([Key(*map(str, key)) for key in _unpack(packed)])
    activations = index.rows_of["activations"]
    if len(activations) and activations[-1] >= len(activations):
        raise ValueError("its activations do not come first")
    return index


@lru_cache(maxsize=1 << 14)
def _lone_index(tag: str) -> Index:
    return Index([Key(tag, "", "", "")])
