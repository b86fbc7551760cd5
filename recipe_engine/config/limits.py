"""How large a recipe may be. Real ones have a few hundred values, nested six deep."""

from recipe_engine.errors import RecipeError

MOST_BYTES = 4 * 2**20
MOST_FILES = 100
MOST_LEVELS = 50
MOST_VALUES = 50_000
MOST_CHARACTERS = 1_000_000
MOST_INTERPOLATIONS = 2_000
MOST_INTERPOLATIONS_IN_A_VALUE = 100
# Each one looks for the nearest spelling, so a file that is no recipe at all would take minutes.
MOST_PROBLEMS = 100

_REMEDY = "Look for aliases or ${...} that repeat each other, and keep data in a file of its own."


def check_depth(depth: int, origin: str) -> None:
    if depth > MOST_LEVELS:
        raise RecipeError(
            f"{origin}: values nest more than {MOST_LEVELS} deep, which is the limit. "
            "Look for brackets that are not closed, or a value that contains itself."
        )


class Size:
    """Counts values as they are made, and refuses the first that is past a limit."""

    def __init__(self) -> None:
        self.values = self.characters = 0

    def add(self, text: str, depth: int, origin: str) -> None:
        self.values += 1
        self.characters += len(text)
        check_depth(depth, origin)
        self.check(origin)

    def check(self, origin: str) -> None:
        for count, most, unit in (
            (self.values, MOST_VALUES, "values"),
            (self.characters, MOST_CHARACTERS, "characters"),
        ):
            if count > most:
                raise RecipeError(f"{origin}: the recipe grows past its limit of {most:,} {unit} here. {_REMEDY}")
