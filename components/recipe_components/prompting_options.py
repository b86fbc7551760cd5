"""How a model is prompted by `generate` and `eval`. A wrong value is refused without waiting for torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from recipe_engine import RecipeError


@dataclass(frozen=True)
class Options:
    """The flags that `generate` and `eval` share, under the same names."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    batch_size: int | None = None
    max_rows: int | None = None
    system: str | None = None
    tools: str | Path | None = None
    plain: bool = False
    columns: Mapping[str, str] | None = None
    encoding: str | None = None
    field: str | None = None
    step: str | int | None = None
    device: str | None = None
    accept_changed_base: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "batch_size", "max_rows"):
            if (value := vars(self)[name]) is not None and value < 1:
                raise RecipeError(f"{flag_of(name)} must be 1 or more, not {value}.")
        if not (self.temperature == 0 or 1e-4 <= self.temperature < math.inf):
            raise RecipeError(f"--temperature must be 0, or a number from 0.0001 up, not {self.temperature}.")
        if not 0 <= (self.seed or 0) < 2**63:
            raise RecipeError(f"--seed must be from 0 to {2**63 - 1}, not {self.seed}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise RecipeError(f"--encoding must be a code page such as cp1252, not {self.encoding}.") from None
        if not all(self.stop_strings):
            raise RecipeError("--stop is empty, so it would end every reply at once. Give a text.")

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"
