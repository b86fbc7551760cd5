"""A tokenizer as GGUF holds it: its tokens, and the name of one of llama.cpp's own ways to split a text."""

import json
import re
from typing import Any

from gguf import TokenType

from recipe_components.data.chat.marks import ASKING
from recipe_components.data.chat.template import ChatTemplate
from recipe_components.export.gguf.families import Metadata
from recipe_components.export.tokenizer_files import adds_bos
from recipe_components.export.trained import Trained

_PROBE = "aB(c 1234"
# Each of llama.cpp's pre-tokenizers cuts the probe in a way of its own.
_PRE_TOKENIZERS = {
    "aB|(|c| 1234": "gpt-2",
    "aB|(|c| |1|2|3|4": "smollm",
    "aB|(c| |123|4": "llama-bpe",
    "aB|(c| |1|2|3|4": "qwen2",
    "a|B|(c| |1|2|3|4": "tekken",
    "a|B|(c| |123|4": "gpt-4o",
}
_NEVER_MERGED = -1e9


class UnknownTokenizer(Exception):
    """llama.cpp has no tokenizer like this one."""


def vocabulary_metadata(trained: Trained, size: int) -> Metadata:
    """Return the keys for a model whose embedding has `size` rows."""
    tokenizer = trained.tokenizer
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnknownTokenizer("its tokenizer is not one of the tokenizers library")
    document = json.loads(tokenizer.backend_tokenizer.to_str())
    if (model := document["model"])["type"] != "BPE":
        raise UnknownTokenizer(f"its tokenizer is a {model['type']} model")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    tokens, types = _tokens(document, size)
    keys: Metadata
    if "ByteLevel" in json.dumps(document["pre_tokenizer"]):
        # llama.cpp insists on a merge. This one never applies, since a byte-level text has no such character.
        lines = [" ".join(pair) for pair in merges] or ["▁ ▁"]
        keys = {"model": "gpt2", "pre": _pre_tokenizer(tokenizer, model), "merges": lines}
    elif model["byte_fallback"]:
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
        keys = {"model": "llama", "pre": "default", "scores": [scores.get(token, _NEVER_MERGED) for token in tokens]}
        keys["add_space_prefix"] = _adds_spaces(trained)
    else:
        raise UnknownTokenizer("its tokenizer neither works on bytes nor falls back on them")
    keys |= {"tokens": tokens, "token_type": types, **_special_tokens(trained, size)}
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return {"general.name": _name(document)} | named | _templates(tokenizer.chat_template)


def _tokens(document: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    model = document["model"]
    has_bytes = model["byte_fallback"]
    found = {
        number: (text, TokenType.BYTE if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL)
        for text, number in model["vocab"].items()
    }
    for added in document["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        if not (has_bytes and "▁" in added["content"]):  # It stands for spaces, which are merged like any text.
            found[added["id"]] = added["content"], TokenType.UNKNOWN if added["content"] == model["unk_token"] else kind
    rows = [found.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
    return [text for text, _ in rows], [int(kind) for _, kind in rows]


def _pre_tokenizer(tokenizer: Any, model: dict[str, Any]) -> str:
    if not model["merges"]:
        return "qwen2"  # With no merges, it makes no difference where a text is cut.
    cuts = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE)
    if not (name := _PRE_TOKENIZERS.get("|".join(piece.replace("Ġ", " ") for piece, _ in cuts))):
        raise UnknownTokenizer("its tokenizer splits a text in a way that is not known here")
    # Under the first name, a word that is a token is taken whole, whatever the merges would make of it.
    return "dbrx" if name == "llama-bpe" and not model["ignore_merges"] else name


def _adds_spaces(trained: Trained) -> bool:
    """llama.cpp puts a space after every control token or after none, so do what the run's prompts had."""
    tokenizer, prompting = trained.tokenizer, trained.prompting
    is_plain = prompting.is_plain(tokenizer)
    text = "a" if is_plain else ChatTemplate(tokenizer, prompting.variables).tried([ASKING], for_reply=True)
    return "".join(tokenizer.tokenize(text)).count("▁") > text.count(" ") + text.count("▁")


def _special_tokens(trained: Trained, size: int) -> Metadata:
    tokenizer = trained.tokenizer
    stops = [token for token in trained.stop_tokens if token < size]
    # llama.cpp has three places for them. Those that training used come first.
    ends = sorted(stops, key=lambda token: (token != tokenizer.eos_token_id, token not in trained.data_stop_tokens))
    numbers = dict(zip(("eos", "eot", "eom"), ends, strict=False))
    numbers |= {"bos": tokenizer.bos_token_id, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    return {f"{name}_token_id": number for name, number in numbers.items() if number is not None and number < size} | {
        "eos_token_ids": stops,
        "add_bos_token": adds_bos(tokenizer, trained.prompting),
        "add_eos_token": False,
    }


def _name(document: dict[str, Any]) -> str:
    """The format has no flag for a token that swallows the spaces after it. llama.cpp goes by the model's name."""
    swallows = {added["content"]: added["rstrip"] for added in document["added_tokens"]}
    is_like_phi3 = swallows.get("<|end|>") and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= swallows.keys()
    return "A phi3 trained with recipe-run" if is_like_phi3 else "A model trained with recipe-run"


def _templates(template: str | dict[str, str] | None) -> Metadata:
    named = template if isinstance(template, dict) else {"default": template}
    return {f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in named.items() if text}
