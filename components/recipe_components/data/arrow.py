"""What Parquet files and hub data sets have in common: rows padded with nulls."""

from typing import Any


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every nested object the keys of all others, as nulls, which a template would then teach."""
    return {column: _stripped(value) for column, value in row.items()}


def _stripped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stripped(item) for key, item in value.items() if item is not None}
    return [_stripped(item) for item in value] if isinstance(value, list) else value
