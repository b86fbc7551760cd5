"""What Parquet files and hub data sets have in common: rows padded with nulls, and stored images."""

from typing import Any

from recipe_engine.extras import import_extra


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every nested object the keys of all others, as nulls, which a template would then teach."""
    return {column: _stripped(value) for column, value in row.items()}


def with_stored_images(rows: Any) -> Any:
    """Have a data set of the `datasets` library give its images as the bytes or the paths that it stores."""
    datasets = import_extra("datasets", "hub")
    stored = datasets.Image(decode=False)
    for column, feature in dict(rows.features or {}).items():
        if isinstance(getattr(feature, "feature", feature), datasets.Image):
            rows = rows.cast_column(column, stored if isinstance(feature, datasets.Image) else datasets.List(stored))
    return rows


def _stripped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stripped(item) for key, item in value.items() if item is not None}
    return [_stripped(item) for item in value] if isinstance(value, list) else value
