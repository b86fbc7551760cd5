"""The names that experts' matrices have in most checkpoints' files, before transformers fuses them into stacks."""

from collections.abc import Collection, Iterable

from recipe_components.models.names import ends_with

FUSED = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("w2",),)}


def named_by_parts(patterns: Collection[str], stacks: Iterable[str]) -> dict[str, list[str]]:
    """Return the stacks of which the patterns name every part, each with the full names of those parts."""
    found: dict[str, list[str]] = {}
    for stack in stacks:
        path, _, own = stack.rpartition(".")
        for parts in ([f"{path}.{part}" for part in parts] for parts in FUSED.get(own, ())):
            if all(any(ends_with(pattern, part) for pattern in patterns) for part in parts):
                found.setdefault(stack, []).extend(parts)
    return found
