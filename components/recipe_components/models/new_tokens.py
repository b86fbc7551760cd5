"""Tokens that a run adds: to the tokenizer, and as rows of the embedding and the head."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.models.info import head_of
from recipe_components.models.weights import Weights
from recipe_components.storage.tensor_files import HostMemory, StoredTensor, bytes_of, rows_of
from recipe_engine import OptionError, RecipeError, TrainingError
from recipe_engine.declarations import Declarations

NewTokens = Mapping[int, Sequence[int]]


class TokenizerInfo(Declarations):
    """What a tokenizer may have.

    Attributes:
        new_tokens: The id of each token that the recipe adds, with the ids that its text had before.
        added_tokens_decoder: The tokens that are matched whole, such as control tokens, by their ids.
    """

    new_tokens: Mapping[int, Sequence[int]] = {}
    added_tokens_decoder: Mapping[int, Any] = {}


def add_to_tokenizer(tokenizer: Any, texts: Sequence[str], is_special: bool = False) -> None:
    """Add tokens. One that the tokenizer has already keeps its id and its rows, and is only marked for training."""
    from tokenizers import AddedToken

    if blank := [text for text in texts if not text.strip()]:
        raise OptionError("add_tokens", f"has {blank[0]!r}, which is blank. Remove it.")
    known, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    pieces = {text: tokenizer.encode(text, add_special_tokens=False) for text in texts}
    pieces |= {text: [known[text]] for text in texts if text in known}
    tokenizer.add_tokens(
        [AddedToken(text, special=is_special, normalized=False) for text in pieces if text not in added]
    )
    for text in (text for text in pieces if text not in added):
        # A byte-level decoder takes letters such as é for the bytes that they stand for in its own vocabulary.
        if (back := tokenizer.decode([tokenizer.convert_tokens_to_ids(text)])).strip() != text.strip():
            remedy = "Begin it with a space, write it in ASCII, or remove it."
            raise OptionError("add_tokens", f"has {text!r}, which this tokenizer would decode as {back!r}. {remedy}")
    found = {tokenizer.convert_tokens_to_ids(text): own for text, own in pieces.items()}
    tokenizer.new_tokens = {**TokenizerInfo(tokenizer).new_tokens, **found}


def added_texts(tokenizer: Any) -> dict[str, str]:
    """Return the tokens that the recipe adds by their ids, in the form that JSON keeps."""
    return {str(token): tokenizer.convert_ids_to_tokens(token) for token in sorted(TokenizerInfo(tokenizer).new_tokens)}


def unknown_token(token: int, rows: int, tokenizer: Any = None) -> RecipeError:
    text = f" ({tokenizer.decode([token])!r})" if tokenizer else ""
    return RecipeError(
        f"The data has token {token}{text}, but the model knows only {rows} tokens. Use the model's own tokenizer, or "
        "list the token in tokenizer.add_tokens, or raise model.config.vocab_size for a model with random weights."
    )


def grow_tables(model: Any, tokens: NewTokens) -> dict[str, list[int]]:
    """Give a model on meta a row for each token. Return the new rows of each layer, by the layer's name."""
    before = {name: parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}
    count, head = len(model.get_input_embeddings().weight), head_of(model)
    if isinstance(head, nn.Linear) and head.out_features < count and max(tokens) >= head.out_features:
        problem = f"cannot take new tokens: its embedding has {count:,} rows and its head {head.out_features:,}"
        raise OptionError("", f"{problem}, and transformers resizes both alike. Use tokens that it has.")
    if max(tokens) >= count:
        model.resize_token_embeddings(max(tokens) + 1, mean_resizing=False)
    ends, ids = (model.get_input_embeddings(), head_of(model)), sorted({*tokens, *range(count, max(tokens))})
    return {
        name: ids
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Embedding | nn.Linear)
        and (layer in ends or layer.weight.shape != before.get(f"{name}.weight", layer.weight.shape))
    }


class GrownWeights:
    """A base's weights, in which each new token starts as the mean of the tokens that its text was made of.

    That keeps its logit among theirs, so the model's predictions hardly change, and yet no two new tokens are alike.
    """

    def __init__(self, base: Weights, model: nn.Module, rows: Mapping[str, list[int]], tokens: NewTokens) -> None:
        self.base, self.tokens = base, tokens
        self.rows = {f"{name}.weight": ids for name, ids in rows.items()}
        grown = [model.get_submodule(name).weight for name in rows]
        grown += [bias for name in rows if (bias := getattr(model.get_submodule(name), "bias", None)) is not None]
        named = model.named_parameters(remove_duplicate=False)
        self.shapes = {name: tuple(own.shape) for name, own in named if any(own is item for item in grown)}
        self._located = cache(self._grown)

    def __contains__(self, name: str) -> bool:
        return name in self.base

    def read(self, name: str) -> Tensor:
        if name not in self.shapes:
            return self.base.read(name)
        if stored := self.locate(name):
            return stored.read()
        value = self.base.read(name)
        return self._grown(name, StoredTensor(HostMemory(value), 0, value.dtype, tuple(value.shape))).read()

    def locate(self, name: str) -> StoredTensor | None:
        stored = self.base.locate(name)
        return self._located(name, stored) if stored and name in self.shapes else stored

    def _grown(self, name: str, old: StoredTensor) -> StoredTensor:
        mean = cache(lambda: sum(rows.sum(0) for rows in rows_of(old)) / old.shape[0])

        def start_of(token: int) -> Any:
            pieces = [old.rows(at, at + 1).read().float() for at in self.tokens.get(token, ()) if at < old.shape[0]]
            return torch.cat(pieces).mean(0) if pieces else mean()

        starts = {token: start_of(token).to(old.dtype) for token in self.rows.get(name, ())}
        return StoredTensor(_Overlaid(old, starts), 0, old.dtype, self.shapes[name])


class _Overlaid:
    """A tensor in a file, followed by zeros, with some of its rows replaced."""

    def __init__(self, old: StoredTensor, rows: Mapping[int, Tensor]) -> None:
        self.old, self.width = old, old.nbytes // old.shape[0]
        self.rows = {number * self.width: bytes_of(row) for number, row in rows.items()}
        self.starts = sorted(self.rows)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        count, stop = min(max(self.old.nbytes - offset, 0), len(buffer)), offset + len(buffer)
        self.old.file.read_into(self.old.offset + offset, buffer[:count])
        buffer[count:] = bytes(len(buffer) - count)
        for start in self.starts[bisect_left(self.starts, offset - self.width + 1) : bisect_left(self.starts, stop)]:
            first, last = max(start, offset), min(start + self.width, stop)
            buffer[first - offset : last - offset] = self.rows[start][first - start : last - start]

    def write(self, offset: int, data: memoryview) -> None:
        raise TrainingError("A base model's weight cannot be changed.")
