"""The run's tokenizer or processor, in files that transformers 4, llama.cpp's converter and Ollama read too."""

import shutil
from pathlib import Path
from typing import Any

from recipe_components.data.chat.marks import ASKING
from recipe_components.data.chat.template import ChatTemplate
from recipe_components.data.prompting import Prompting
from recipe_components.export.config_files import write_json
from recipe_components.models import Tokenizer
from recipe_components.models.pretrained import read_json
from recipe_engine import Recipe

_OF_LOADING = ("is_local", "local_files_only", "backend", "name_or_path", "tokenizer_file")
_OLDER_CLASSES = {"TokenizersBackend": "PreTrainedTokenizerFast"}
_FLAGS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def is_the_models(recipe: Recipe) -> bool:
    """Tell whether the run's tokenizer is the one in the base model's folder."""
    tokenizer, processor = recipe.specs["tokenizer"], recipe.specs["processor"]
    is_named = any(spec.options.get("pretrained_model_name_or_path") for spec in (tokenizer, processor))
    return tokenizer.target is Tokenizer and not is_named


def write_tokenizer(tokenizer: Any, processor: Any, folder: Path) -> None:
    """Write over the base's files that the folder may hold, so that none of them contradicts the run."""
    from transformers import PreTrainedTokenizerBase

    path = folder / "tokenizer_config.json"
    of_base = read_json(path)
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    if hasattr(saved := processor or tokenizer, "save_pretrained"):
        saved.save_pretrained(folder)
    if isinstance(tokenizer, PreTrainedTokenizerBase) and path.is_file():
        write_json(_for_every_reader(of_base, read_json(path), tokenizer), path)
        _update_older_files(tokenizer, folder)


def _for_every_reader(of_base: dict[str, Any], saved: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    settings = {key: value for key, value in (of_base | saved).items() if key not in _OF_LOADING}
    if kind := settings.get("tokenizer_class"):
        settings["tokenizer_class"] = _OLDER_CLASSES.get(kind, kind)
    # transformers 4 takes the first of these for a mapping, and fails on a list.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    added = tokenizer.added_tokens_decoder.items()
    settings["added_tokens_decoder"] = {str(at): {flag: getattr(own, flag) for flag in _FLAGS} for at, own in added}
    # It also rebuilds some tokenizers' first token from this, which transformers 5 keeps only in tokenizer.json.
    settings["add_bos_token"] = opens_with_bos(tokenizer)
    settings.pop("chat_template", None)
    if isinstance(template := tokenizer.chat_template, dict):
        settings["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
    elif template:
        settings["chat_template"] = template
    return dict(sorted(settings.items()))


def opens_with_bos(tokenizer: Any) -> bool:
    """Tell whether the tokenizer puts its BOS token before a text."""
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]


def adds_bos(tokenizer: Any, prompting: Prompting) -> bool:
    """Tell whether a reader that adds the BOS token to each prompt would give the run's tokens."""
    if not opens_with_bos(tokenizer) or prompting.is_plain(tokenizer):
        return opens_with_bos(tokenizer)
    return ChatTemplate(tokenizer, prompting.variables).tried([ASKING]).startswith(tokenizer.bos_token)


def _update_older_files(tokenizer: Any, folder: Path) -> None:
    """A processor of transformers 4 has two files of its own, which would keep the base's template and settings."""
    older, template = read_json(path := folder / "chat_template.json"), tokenizer.chat_template
    if older and isinstance(template, str) and older.get("chat_template") != template:
        write_json({"chat_template": template}, path)
    older = read_json(path := folder / "preprocessor_config.json")
    now = read_json(folder / "processor_config.json").get("image_processor", {})
    shared = {key: value for key, value in now.items() if key in older and key != "image_processor_type"}
    if older | shared != older:
        write_json(older | shared, path)
