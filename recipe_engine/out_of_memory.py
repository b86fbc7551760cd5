"""Tells a lack of memory from other errors, and names the settings that need less."""

from collections.abc import Iterator
from contextlib import contextmanager

from recipe_engine.bindings import from_components
from recipe_engine.config.spec import Recipe
from recipe_engine.errors import TrainingError, first_line


def is_out_of_memory(error: BaseException) -> bool:
    """Tell by its type or its words. Only CUDA's allocator has a type for it, and not the CPU's, MPS's or cuBLAS's."""
    signs = ("out of memory", "can't allocate memory", "alloc_failed", "bad_alloc")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )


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
