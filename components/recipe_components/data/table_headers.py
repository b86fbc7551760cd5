"""The rules for a header that CSV files and workbooks share."""

from collections import Counter
from collections.abc import Iterable, Sequence

from recipe_engine import RecipeError

MOST_TITLE_ROWS = 20


def checked_header(cells: Iterable[str], place: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    if twice := [cell for cell, count in Counter(header).items() if cell and count > 1]:
        raise RecipeError(f"{place}: two columns are named {twice[0]}. Rename one.")
    return header


def no_header(place: str, first_rows: Sequence[list[str]], hint: str) -> RecipeError:
    """Make the refusal of a table with no known header. It quotes the widest of the first rows."""
    columns = max(first_rows[:3], key=len)
    return RecipeError(f"{place}: no header names known columns. It has {', '.join(columns)[:200]}. {hint}")
