"""Tells a lack of memory from other errors, and names the settings that need less."""

from collections.abc import Iterator
from contextlib import contextmanager

from recipe_engine.config.spec import Recipe
from recipe_engine.errors import TrainingError, first_line


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has a type for it. The CPU's, MPS's and cuBLAS's each have their words."""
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
        remedies = "".join(f"\n  {remedy}" for remedy in _remedies(recipe))
        raise TrainingError(
            f"Memory ran out: {first_line(error)[:200]}.\nCheckpoints are untouched. These need less:{remedies}"
        ) from error


def _remedies(recipe: Recipe) -> Iterator[str]:
    specs = recipe.specs
    if "swap" in specs and specs["swap"].options.get("memory"):
        yield "a lower --swap.memory"
    else:
        yield "--swap.memory SIZE, such as 4GiB: it finds settings that fit, or names the smallest size that can"
    if specs["step_scheduler"].options.get("local_batch_size", 1) > 1:
        yield "--step_scheduler.local_batch_size 1"
    if "activation_checkpointing" not in specs:
        yield "--activation_checkpointing true"
    yield "in a new run, a lower --dataset.max_length" + (", or --peft true" if "peft" not in specs else "")
