"""The files of a base model besides its weights: its licence, its tokenizer's files, its own code."""

import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from recipe_engine.errors import first_line

log = logging.getLogger(__name__)

BASE_CARD = "README.base.md"
# Old weights in any format. A reader might take them for the new ones.
WEIGHTS = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|gguf|ggml|onnx(_data)?|h5|msgpack|ot|tflite|mlmodel|nemo|npz)(\.index\.json)?$"
)
_TOKENIZER = re.compile(
    r"tokenizer.*|vocab\.(json|txt)|merges\.txt|(special_tokens_map|added_tokens|tekken)\.json|.*\.(model|tiktoken)"
)
# What these say of the base would be wrong of the result.
_STALE = re.compile(r"adapter_config\.json|Modelfile|params\.json|.*\.kept\d*")


def base_files(folder: Path, name: str, options: Mapping[str, Any]) -> dict[str, Path]:
    """Find the files by their paths in the base. Those of a hub model that the run never needed are downloaded.

    Args:
        folder: The base's folder, or its snapshot in the hub's cache.
    """
    files = files_here(folder)
    if not folder.is_dir():
        log.warning(f"{name} is gone, so its licence and other files cannot go with the result.")
    if folder == Path(name) or not folder.is_dir():
        return files
    from huggingface_hub import HfApi, hf_hub_download

    try:
        names = _wanted(HfApi().list_repo_files(name, revision=folder.name))
        hub: dict[str, Any] = {"revision": folder.name, "cache_dir": options.get("cache_dir")}
        return {own: files.get(own) or Path(hf_hub_download(name, own, **hub)) for own in names}
    except Exception as error:  # The result matters more than its licence file, and the HTTP library has its own types.
        log.warning(f"Only those files of {name} that are in the cache go with the result: {first_line(error)}.")
        return files


def files_here(folder: Path) -> dict[str, Path]:
    names = _wanted([path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()])
    return {name: folder / name for name in names}


def _wanted(names: list[str]) -> list[str]:
    """Leave out weights, each folder that holds some, and hidden files, which may hold secrets."""
    paths = [PurePosixPath(name) for name in names]
    heavy = {path.parts[0] for path in paths if WEIGHTS.search(path.name)}
    shown = (path for path in paths if str(path) == ".gitattributes" or "/." not in f"/{path}")
    return [str(path) for path in shown if path.parts[0] not in heavy and not _STALE.fullmatch(str(path))]


def is_of_tokenizer(name: str) -> bool:
    return bool(_TOKENIZER.fullmatch(name))


def is_licence(name: str) -> bool:
    """Tell whether a file says on what terms the base may be used. Its card usually does."""
    return name == "README.md" or bool(re.match("LICEN[CS]E|NOTICE|COPYING|USE_POLICY", name, re.IGNORECASE))


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    for name, path in files.items():
        target = folder / (BASE_CARD if name == "README.md" else name)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
