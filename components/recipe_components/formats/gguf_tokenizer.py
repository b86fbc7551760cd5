"""A tokenizer that gives llama.cpp's token ids, from a GGUF file's vocabulary.

transformers can make one too, but it splits as GPT-2 does wherever it does not know the file's way, and it passes over
`add_space_prefix` and Llama 3's rule for whole words.
"""

import re
from typing import Any

from recipe_components.formats.format import refusal
from recipe_components.formats.gguf_header import Metadata
from recipe_engine import OptionError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
# These are llama.cpp's names for the ways to split a text before merging.
_LIKE_GPT2 = ("gpt-2", "phi-2", "gigachat", "mellum", "mpt", "olmo")
_DIGITS_FIRST = ("smollm", "starcoder", "refact", "command-r")
# With these, a word that is a token is taken whole, and BOS is added unless the file says otherwise.
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken")
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS, _CASED_WORDS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+", f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
# Each has a pattern for words, the most digits in a piece, and what a run of punctuation takes with it.
_BY_PATTERN = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3", "dbrx", "smaug-bpe"), (_WORDS, 3, r"\r\n")),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez"), (_WORDS, 1, r"\r\n")),
    **dict.fromkeys(("gpt-4o", "llama4"), (f"{_CASED_WORDS}{_SUFFIX}?", 3, r"\r\n/")),
    "tekken": (_CASED_WORDS, 1, r"\r\n/"),
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def tokenizer_of(metadata: Metadata) -> Any:
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast

    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if keys.get("model") not in ("llama", "gpt2") or not keys.get("tokens"):
        raise _unknown(f"is of the kind {keys.get('model', 'none')}")
    is_sentencepiece, tokens = keys["model"] == "llama", keys["tokens"]
    types = keys.get("token_type") or [_NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise _unknown("does not give each token a type")
    # The converter fills the vocabulary up to the embedding's size, and tokens that a run adds belong in those rows.
    size = 1 + max((number for number, kind in enumerate(types) if kind != _UNUSED), default=0)
    vocabulary = {token: number for number, token in enumerate(tokens[:size])}
    usual = {"unknown": 0, "bos": 1, "eos": 2} if is_sentencepiece else {}
    numbers: dict[str, Any] = {role: keys.get(f"{name}_token_id", usual.get(name)) for role, name in _ROLES.items()}
    # A token with a role is matched whole, and some files give BOS the id of a comma.
    roles = {
        role: tokens[number]
        for role, number in numbers.items()
        if number in range(size) and (types[number] != _NORMAL or re.fullmatch(r"<.+>|\[.+\]", tokens[number]))
    }
    core = (
        _sentencepiece(keys, vocabulary, types, roles.get("unk_token"))
        if is_sentencepiece
        else _byte_level(keys, vocabulary)
    )
    # The format has no flag for a token that swallows the spaces after it. llama.cpp goes by the model's name.
    is_phi3 = bool(re.search("phi-?3", str(metadata.get("general.name", "")).lower()))
    added = {}
    for token, kind in zip(tokens[:size], types, strict=False):
        if token and (kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or token in roles.values()):
            swallows = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            is_special = kind != _USER_DEFINED or token in roles.values()
            added[token] = AddedToken(token, special=is_special, normalized=False, rstrip=swallows)
    core.add_tokens(list(added.values()))
    adds_bos = keys.get("add_bos_token", is_sentencepiece or keys.get("pre") in _LIKE_LLAMA3)
    adds = {"bos_token": adds_bos, "eos_token": keys.get("add_eos_token", False)}
    # transformers writes these into a template, in which such signs have a meaning.
    for token in (own for role, own in roles.items() if adds.get(role) and re.search(r"^$|^\$|[ :]", own)):
        raise _unknown(f"puts {token!r} around every text, which transformers cannot do")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core,
        add_bos_token=adds_bos and "bos_token" in roles,
        add_eos_token=adds["eos_token"] and "eos_token" in roles,
        clean_up_tokenization_spaces=False,
        **{role: added[token] for role, token in roles.items() if token},
    )
    tokenizer.chat_template = _templates(metadata)
    return tokenizer


def _unknown(fault: str) -> OptionError:
    remedy = "Name the original model's tokenizer in tokenizer.pretrained_model_name_or_path."
    return refusal(f"a GGUF file whose tokenizer {fault}, so that its token ids cannot be told here", remedy)


def _byte_level(keys: Metadata, vocabulary: dict[str, int]) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    name = keys.get("pre", "")
    if name not in (*_LIKE_GPT2, *_DIGITS_FIRST, *_BY_PATTERN):
        raise _unknown(f"splits a text as {name}" if name else "does not say how it splits a text")
    pairs = (tuple(line.split(" ")) for line in keys.get("merges", ()))
    merges = [pair for pair in pairs if len(pair) == 2 and all(own in vocabulary for own in (*pair, "".join(pair)))]
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in _LIKE_LLAMA3))
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in _BY_PATTERN)]
    if name in _BY_PATTERN:
        words, digits, trailing = _BY_PATTERN[name]
        pattern = rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{trailing}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        steps.insert(0, pre_tokenizers.Split(Regex(pattern), "isolated"))
    if name in _DIGITS_FIRST:
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return core


def _sentencepiece(keys: Metadata, vocabulary: dict[str, int], types: list[int], unknown: str | None) -> Any:
    """Any two neighbours that together are a token are merged, in the order of that token's score."""
    from tokenizers import Tokenizer, decoders, models, normalizers
    from transformers.tokenization_utils_base import generate_merges

    scores = keys.get("scores", ())
    if len(scores) != len(types) or len({own for own, kind in zip(scores, types, strict=True) if kind == _NORMAL}) < 2:
        raise _unknown("has no scores by which to order its merges")
    merges = generate_merges(vocabulary, {token: scores[number] for token, number in vocabulary.items()})
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    spelling: list[Any] = [normalizers.Replace(" ", "▁")]
    reading = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", True):  # A normalizer adds it after every added token too, as llama.cpp does.
        spelling.insert(0, normalizers.Prepend("▁"))
        reading.append(decoders.Strip(" ", 1, 0))
    core.normalizer, core.decoder = normalizers.Sequence(spelling), decoders.Sequence(reading)
    return core


def _templates(metadata: Metadata) -> str | dict[str, str] | None:
    prefix, default = "tokenizer.chat_template.", metadata.get("tokenizer.chat_template")
    named = {key.removeprefix(prefix): text for key, text in metadata.items() if key.startswith(prefix)}
    return named | ({"default": default} if default else {}) if named else default
