"""Tokenizers of each kind that published models have, learned from a few lines."""

import functools
import json

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

SIZE = 640
TEXTS = [
    "It's 12345 o'clock, isn't it? WE'LL see: 3.14159, 2,048 and 007.",
    "  two leading spaces,\ttabs\t\tand   runs of   spaces  ",
    "lines\n\n\nof text\r\n  indented(code) {x_1 = camelCase/HTTPServer;}\n",
    "Grüße aus Köln, ¿qué tal? Привет, мир! 你好，世界。こんにちは",  # noqa: RUF001
]
# Characters that no tokenizer here has seen, and so must spell in bytes.
UNSEEN = "🙂👩‍👩‍👧 ｆｕｌｌ שלום \x7f a\u00a0b"  # noqa: RUF001
CONTROL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{{ bos_token or '' }}{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_OTHER, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lo}]", r"[\p{Ll}\p{Lo}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_case(suffix, digits):
    words = f"{_OTHER}{_UPPER}*{_LOWER}+{suffix}|{_OTHER}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_SPLITS = {
    "llama3": rf"{_SUFFIX}|{_OTHER}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "tekken": _by_case("", ""),
    "o200k": _by_case(f"{_SUFFIX}?", "{1,3}"),
}
_CLASSES = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "llama": "LlamaTokenizer", "gemma": "GemmaTokenizer"}


def _learned(is_byte_level):
    """Merges that cross words and numbers, so that a text cut in the wrong places gives other tokens."""
    core = Tokenizer(models.BPE())
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = whole if is_byte_level else pre_tokenizers.Metaspace(split=False)
    fixed = CONTROL if is_byte_level else [*CONTROL, *(f"<0x{byte:02X}>" for byte in range(256))]
    alphabet = pre_tokenizers.ByteLevel.alphabet() if is_byte_level else []
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE - 16, special_tokens=fixed, initial_alphabet=alphabet, max_token_length=4, show_progress=False
    )
    core.train_from_iterator(TEXTS, trainer)
    model = json.loads(core.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


@functools.cache
def small_tokenizer(kind):
    vocab, merges = _learned(is_byte_level=kind not in ("llama", "gemma"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    names |= {"extra_special_tokens": CONTROL[3:], "add_bos_token": kind in ("llama", "gemma", "llama3")}
    if kind in _CLASSES:
        tokenizer = getattr(transformers, _CLASSES[kind])(vocab=vocab, merges=merges, **names)
    else:
        core = Tokenizer(models.BPE(vocab, merges, ignore_merges=kind in ("llama3", "tekken")))
        digits = pre_tokenizers.Digits(individual_digits=True)
        split = pre_tokenizers.Split(Regex(_SPLITS[kind]), "isolated") if kind in _SPLITS else digits
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in _SPLITS)
        core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([split, in_bytes]), decoders.ByteLevel()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = TEMPLATE
    return tokenizer
