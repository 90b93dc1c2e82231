"""The files of TensorBoard's Projector tab, which lie beside the event file."""

import contextlib
import io
import json
import math
import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerboard.format import images
from layerboard.model.arrays import Array
from layerboard.model.names import utf8
from layerboard.storage import files

_CONFIG = "projector_config.pbtxt"
_editing_config = threading.Lock()


class Embedding:
    """Checks and encodes the arguments of `add_embedding`."""

    def __init__(
        self, points: Array, labels: Any, header: Sequence[str] | None, pictures: Array | None
    ) -> None:
        if points.ndim != 2:
            raise ValueError(f"mat must have one row for each point, not shape {points.shape}")
        for name, each in {"metadata": labels, "label_img": pictures}.items():
            if each is not None and len(each) != len(points):
                raise ValueError(f"mat has {len(points)} points, but {name} has {len(each)}")
        text = io.BytesIO()
        np.savetxt(text, points.astype(np.float32), "%.9g", "\t")
        # The field of the configuration that names each file, with its name and content.
        self._files = {"tensor_path": ("tensors.tsv", text.getvalue())}
        self._picture_size = None
        if labels is not None:
            self._files["metadata_path"] = "metadata.tsv", _table(labels, header)
        if pictures is not None:
            side = math.ceil(math.sqrt(len(pictures)))
            grid = images.to_pixels(pictures, "NCHW", side)
            square = np.pad(grid, ((0, side * pictures.shape[2] - len(grid)), (0, 0), (0, 0)))
            self._files["image_path"] = "sprite.png", images.encode_png(square)
            self._picture_size = [pictures.shape[3], pictures.shape[2]]

    def save(self, folder: str, tag: str, step: int) -> None:
        """Under the stock writers' names. A later one of the same tag and step replaces it."""
        escaped = re.sub(r'[%/\\:*?"<>|\x00-\x1f]|^\.', lambda found: f"%{ord(found[0]):02x}", tag)
        inside, name = f"{step:05}/{escaped}", f"tensor_name: {_quoted(f'{tag}:{step:05}')}"
        fields = [name]
        for field, (file, content) in self._files.items():
            files.write(files.join(folder, f"{inside}/{file}"), content)
            entry = f"{field}: {_quoted(f'{inside}/{file}')}"
            sprite = f"sprite {{ {entry} single_image_dim: {self._picture_size} }}"
            fields.append(sprite if field == "image_path" else entry)
        path, lines = files.join(folder, _CONFIG), []
        with _editing_config:
            with contextlib.suppress(FileNotFoundError), files.open_file(path) as config:
                lines = config.read().splitlines()
            lines = [each for each in lines if not each.startswith(utf8(f"embeddings {{ {name} "))]
            files.write(path, b"\n".join([*lines, utf8(f"embeddings {{ {' '.join(fields)} }}\n")]))


def _table(labels: Any, header: Sequence[str] | None) -> bytes:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    rows = [header, *labels] if header else [[each] for each in labels]
    if header and any(len(row) != len(header) for row in rows):
        raise ValueError(f"each row of metadata needs {len(header)} values, as metadata_header has")
    # The tab takes the first line for a header only if it has several columns.
    rows = rows[1:] if header and len(header) == 1 else rows
    lines = ("\t".join(re.sub(r"[\t\r\n]", " ", str(cell)) for cell in row) for row in rows)
    return utf8("".join(f"{line}\n" for line in lines))


def _quoted(text: str) -> str:
    return json.dumps(re.sub(r"[\x00-\x1f]", " ", text), ensure_ascii=False)
