"""Uploads a result to the Hugging Face hub."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from recipe_components.export.base_files import is_licence, is_of_tokenizer
from recipe_components.export.own_files import listed_files
from recipe_components.models.pretrained import read_json
from recipe_engine import RecipeError, TrainingError
from recipe_engine.config.secrets import without_secrets
from recipe_engine.errors import first_line, some

log = logging.getLogger(__name__)

_ADAPTER = "adapter_config.json"
# Left from an earlier upload, these would be read in place of the new files, or beside them.
_OF_A_FOLDER = re.compile(
    r"(adapter_)?config\.json|chat_template\.jinja|Modelfile"
    r"|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_OF_GGUF = re.compile(r"(model|adapter|base)\.gguf")
# A base on this machine may be another trainer's folder, with its logs and its data.
_OF_A_MODEL = re.compile(
    r"[^/]*(config|index|labels|recipe_run)\.json|[^/]*\.(safetensors|gguf|py|md)|.*\.jinja|chat_template\.json"
    r"|Modelfile|\.gitattributes"
)


class Repository:
    """It is checked when it is named, so that a wrong name or a missing login costs no export."""

    def __init__(self, name: str, is_public: bool) -> None:
        self.api, self.is_public = HfApi(), is_public
        with _explained(RecipeError, "Check the name, the network and `hf auth login`."):
            validate_repo_id(name)
            user = self.api.whoami()["name"]
            self.name = name if "/" in name else f"{user}/{name}"
            try:
                is_private = self.api.model_info(self.name).private
            except RepositoryNotFoundError:
                return
        if not is_private and not is_public:
            raise RecipeError(f"--push: {self.name} exists and is public. Add --public, or name another repository.")
        if is_private and is_public:
            raise RecipeError(f"--public: {self.name} exists and is private. Leave it out, or open it on the hub.")

    def push(self, folder: Path) -> str:
        """Upload the folder in one commit, and return the repository's address."""
        files: dict[str, Path | bytes] = {
            path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()
        }
        written = listed_files(folder) or files
        if others := [name for name in files if name not in written or not _is_of_the_model(name)]:
            log.warning(f"These are not known as a model's files, so they are not uploaded: {some(others, 10)}.")
            files = {name: path for name, path in files.items() if name not in others}
        if Path(base := (config := read_json(folder / _ADAPTER)).get("base_model_name_or_path") or "").is_absolute():
            log.warning(f"The adapter's base is a folder here. The upload calls it {Path(base).name}; share it too.")
            files[_ADAPTER] = json.dumps(config | {"base_model_name_or_path": Path(base).name}, indent=2).encode()
        with _explained(TrainingError, f"The export is whole. Retry with: hf upload --private {self.name} {folder}"):
            address = self.api.create_repo(self.name, private=not self.is_public, exist_ok=True)
            earlier = set(self.api.list_repo_files(self.name)) - files.keys()
            # GGUF files and a folder for transformers can share a repository, so each replaces only its own kind.
            kind = _OF_GGUF if any(map(_OF_GGUF.fullmatch, files)) else _OF_A_FOLDER
            if stale := sorted(filter(kind.fullmatch, earlier)):
                log.info(f"The upload takes the place of {some(stale, 10)}. The repository's history keeps them.")
            operations: list[CommitOperation] = [CommitOperationDelete(name) for name in stale]
            operations += [CommitOperationAdd(name, content) for name, content in files.items()]
            self.api.create_commit(self.name, operations, commit_message="Upload a result of recipe-run")
        return str(address)


def _is_of_the_model(name: str) -> bool:
    return bool(_OF_A_MODEL.fullmatch(name)) or is_licence(name) or is_of_tokenizer(name)


@contextmanager
def _explained(kind: type[Exception], remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The HTTP library has its own types.
        raise kind(f"--push: {without_secrets(first_line(error), ())}. {remedy}") from error
