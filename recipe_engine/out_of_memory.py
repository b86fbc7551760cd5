"""Names the settings that need less, when memory has run out."""

from collections.abc import Iterator
from contextlib import contextmanager

from recipe_engine.bindings import from_components
from recipe_engine.config.spec import Recipe
from recipe_engine.errors import TrainingError, first_line, is_out_of_memory


@contextmanager
def memory_explained(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedies = "".join(f"\n  {remedy}" for remedy in from_components("conventions:memory_remedies")(recipe))
        raise TrainingError(
            f"Memory ran out: {first_line(error)[:200]}.\nCheckpoints are untouched. These need less:{remedies}"
        ) from error
