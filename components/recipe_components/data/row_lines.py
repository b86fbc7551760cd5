"""A program's rows as lines of JSON. An image or bytes become a data URL."""

import base64
import datetime
import decimal
import enum
import io
import json
import os
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from recipe_components.data.arrow import with_stored_images, without_nulls
from recipe_components.data.examples import BadRow, too_deep
from recipe_engine.errors import first_line

# A row that JSON cannot hold has this and the cause for its line, so that it is counted and skipped as any bad row is.
BAD_ROW = "# "
_MODES_OF_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def lines_of(rows: Any) -> Iterator[str]:
    encoder = json.JSONEncoder(ensure_ascii=False, default=as_plain)
    for row in _each_of(rows):
        try:
            yield encoder.encode(row)
        except RecursionError:
            yield f"{BAD_ROW}{too_deep()}"
        except BadRow as error:
            yield f"{BAD_ROW}{error}"
        except (OSError, TypeError, ValueError) as error:
            yield f"{BAD_ROW}the row cannot be kept as JSON: {first_line(error)}."


def is_table(value: Any) -> bool:
    """Tell whether iterating over it would give the names of columns, or rows that are padded with nulls."""
    return isinstance(value, Mapping) or _is_a(value, "pandas", "DataFrame") or _is_a(value, "datasets", "Dataset")


def _each_of(rows: Any) -> Iterator[Any]:
    if not _is_a(rows, "datasets", "Dataset"):
        return (rows[index] for index in range(len(rows)))
    # A transform that the user has set makes the rows. Any other format only changes the types of their values.
    return map(without_nulls, rows if rows.format["type"] == "custom" else with_stored_images(rows.with_format(None)))


def _is_a(value: Any, module: str, name: str) -> bool:
    """A program that has such a value has imported its library, so we need not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def as_plain(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    if _is_a(value, "PIL.Image", "Image"):
        return as_plain(_without_loss(value))
    if type(value).__name__ in ("NAType", "NaTType"):  # How pandas says that a value is absent.
        return None
    if isinstance(value, os.PathLike | decimal.Decimal | uuid.UUID | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    if _is_a(value, "numpy", "ndarray") or _is_a(value, "numpy", "generic") or _is_a(value, "torch", "Tensor"):
        return value.tolist()
    raise BadRow(f"the row holds a {type(value).__name__}. Use text, numbers, lists, mappings and images.")


def _without_loss(image: Any) -> bytes:
    from PIL import ImageOps

    # Upright first, because the new file lacks the camera's note of how it was held.
    ImageOps.exif_transpose(image).save(file := io.BytesIO(), "PNG" if image.mode in _MODES_OF_PNG else "TIFF")
    return file.getvalue()
