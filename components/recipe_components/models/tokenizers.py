"""Tokenizers: a model's own, or one that needs no files."""

from pathlib import Path
from typing import Any

from recipe_components.models.chat_templates import set_chat_template
from recipe_components.models.gguf_base import is_gguf, open_gguf
from recipe_components.models.hub import fetch, hub_errors
from recipe_components.models.info import ModelInfo
from recipe_components.models.new_tokens import add_to_tokenizer
from recipe_components.traits import DENOISER, SEES_IMAGES
from recipe_engine import OptionError, Recipe, Void
from recipe_engine.config.values import NameOrPath

_NAME = "pretrained_model_name_or_path"
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def Tokenizer(
    recipe: Recipe,
    processor: Any = None,
    pretrained_model_name_or_path: NameOrPath | None = None,
    revision: str | None = None,
    cache_dir: Path | None = None,
    trust_remote_code: bool | None = None,
    chat_template: NameOrPath | None = None,
    add_tokens: list[str] | None = None,
) -> Any:
    """A Hugging Face tokenizer. Unless one is named, it is the model's, or None for a model that has none.

    Args:
        pretrained_model_name_or_path: A tokenizer on the hub, or a folder.
        revision: A branch, tag or commit. The model's own tokenizer follows the model's.
        cache_dir: Where downloads are kept. By default, where the model's are.
        trust_remote_code: Let the repository run its own code. The model's own tokenizer follows the model's.
        chat_template: In place of the tokenizer's own: `plain`, `chatml`, a Jinja file, or Jinja text. `chatml` adds
            its two control tokens if they are lacking.
        add_tokens: Texts that each become one token. The model gets rows for them, which LoRA trains too.
    """
    if processor is not None:
        if pretrained_model_name_or_path or revision or ((chat_template or add_tokens) and not processor.tokenizer):
            raise OptionError("", f"is the processor's own here. Name another with processor.{_NAME}.")
        if chat_template:
            processor.chat_template = set_chat_template(processor.tokenizer, chat_template).chat_template
        return _with_tokens(processor.tokenizer, add_tokens)
    model = recipe.specs["model"]
    own = {"revision": revision, "cache_dir": cache_dir, "trust_remote_code": trust_remote_code}
    inherited = ["cache_dir"] if pretrained_model_name_or_path else list(own)
    hub = {key: model.options.get(key) if value is None and key in inherited else value for key, value in own.items()}
    hub["trust_remote_code"] = bool(hub["trust_remote_code"])  # None would make transformers ask on the terminal.
    tokenizer = None
    if pretrained_model_name_or_path:
        tokenizer = load_tokenizer(pretrained_model_name_or_path, _NAME, hub)
    elif option := next((key for key in (_NAME, "config") if isinstance(model.options.get(key), str)), None):
        with model.blamed():
            tokenizer = load_tokenizer(model.options[option], option, hub)
    elif name := ModelInfo(model.instance).name_or_path:
        with model.blamed():
            tokenizer = load_tokenizer(name, "", hub)
    if tokenizer is None and (pretrained_model_name_or_path or chat_template or add_tokens):
        raise OptionError("", f"has no tokenizer files to load. Name a folder that has them in tokenizer.{_NAME}.")
    return _with_tokens(set_chat_template(tokenizer, chat_template) if chat_template else tokenizer, add_tokens)


def _with_tokens(tokenizer: Any, texts: list[str] | None) -> Any:
    if texts:
        add_to_tokenizer(tokenizer, texts)
    return tokenizer


def load_tokenizer(name: str, option: str, hub: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    with hub_errors(option, name):
        if is_gguf(name):
            return open_gguf(name, hub).tokenizer()
        # Given a folder with only a config, transformers makes up an empty tokenizer.
        if Path(name).is_dir() and not any(fetch(name, filename, hub) for filename in _TOKENIZER_FILES):
            return None
        return AutoTokenizer.from_pretrained(name, **hub)


def ByteTokenizer(chat_template: NameOrPath = "chatml", add_tokens: list[str] | None = None) -> Any:
    """259 tokens: one for each byte, and ChatML's three control tokens. For models from a config.

    Args:
        chat_template: `chatml`, `plain`, a Jinja file, or Jinja text.
        add_tokens: Texts that each become one token.
    """
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(pieces[:3])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<|endoftext|>", eos_token="<|im_end|>")
    return _with_tokens(set_chat_template(tokenizer, chat_template), add_tokens)


vars(Tokenizer)["void_options"] = (
    Void(
        "cache_dir",
        "trust_remote_code",
        when=lambda options, recipe: recipe.provides(SEES_IMAGES) or recipe.provides(DENOISER),
        reason="when the tokenizer comes with the model's processor. Set it under `model`.",
    ),
    Void(
        "revision",
        when=lambda options, recipe: options[_NAME] and Path(options[_NAME]).exists(),
        reason="on a tokenizer that is not from the hub. Remove it.",
    ),
)
