"""What a result's folder remembers of its run, for `generate` and `verify`. It holds no path of this machine."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch.utils._pytree import tree_map_only

from recipe_components.data.prompting import Prompting
from recipe_components.export.config_files import write_json
from recipe_engine import RecipeError
from recipe_engine.config.secrets import without_secrets
from recipe_engine.errors import first_line

RECORD = "recipe_run.json"


@dataclass(frozen=True)
class Record:
    """It may come from a stranger, so it is only ever read as data.

    Attributes:
        step: The step of the run that the weights are from.
        base_fingerprint: That of the base, if it is a folder. An adapter's own config names a hub model's commit.
        config_changes: The settings of the base's config that the run changed.
    """

    step: int | None = None
    base_fingerprint: str | None = None
    config_changes: dict[str, Any] = field(default_factory=dict)
    prompting: Prompting = field(default_factory=Prompting)

    def write(self, folder: Path, secrets: Collection[str]) -> None:
        document = TypeAdapter(Record).dump_python(self, mode="json", exclude_defaults=True)
        write_json(tree_map_only(str, lambda text: without_secrets(text, secrets), document), folder / RECORD)

    @staticmethod
    def read(path: Path | None) -> "Record":
        """Read the file, or return an empty record for a model that has none."""
        try:
            return TypeAdapter(Record).validate_json(path.read_bytes()) if path and path.is_file() else Record()
        except (OSError, ValidationError) as error:
            raise RecipeError(f"{path} cannot be read: {first_line(error)}. Restore or delete it.") from error
