"""Users' names for layers and tags, as text that can always be stored."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import count


def utf8(text: str) -> bytes:
    """Valid UTF-8, whatever the text: one tag that is not stops TensorBoard loading every run."""
    return text.encode(errors="backslashreplace")


def text_of(stored: bytes) -> str:
    return stored.decode(errors="backslashreplace")


def valid(text: str) -> str:
    return utf8(text).decode()


def matches(layer: str, glob: str) -> bool:
    """A block's exact name stands for all that is inside it."""
    return layer == glob or layer.startswith(f"{glob}.") or fnmatchcase(layer, glob)


def numbered(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names, with "-2", "-3" … added to any that is not the first of its kind."""
    used, unique = set(taken), []
    for base in names:
        candidates = (f"{base}-{number}" if number > 1 else base for number in count(1))
        unique.append(next(each for each in candidates if each not in used))
        used.add(unique[-1])
    return unique
