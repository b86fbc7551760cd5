"""Token shards or raw text, for training on every token."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from recipe_components.data.chat_dataset import ChatDataset
from recipe_components.data.file_rows import VOID_BY_KIND_OF_FILE
from recipe_components.data.folders import FileListing
from recipe_components.data.token_shards import SUFFIXES, Shard, open_shard, stretch_of
from recipe_components.data.windows import Windows
from recipe_engine import Mesh, OptionError, Recipe, Void
from recipe_engine.config.rows import Rows
from recipe_engine.config.values import InputPath
from recipe_engine.errors import some

Share = Annotated[float, Field(ge=0, le=1)]


class PretrainingDataset(Windows):
    """All tokens of some files in a row, cut into examples of one length. Attention runs on across documents.

    Args:
        path: A file, a folder, a pattern or a list of those: shards (`.npy`, `.bin` with a header, or Megatron's `.bin`
            and `.idx`), or else documents in any file that `ChatDataset` reads, which are tokenized into the cache.
        rows: In place of `path`, the documents themselves, as for `ChatDataset`.
        sequence_length: The label tokens of each example.
        max_tokens: Use only the first this many, rounded up to whole examples.
        validation_tokens: Hold the last this many out as a validation set, rounded up to whole examples.
        vocab_size: Tokens from this one up are refused. By default the model's, if the recipe states it, or else the
            tokenizer's.
        text_unit: What makes one document of a plain text file.
        cache_dir: For documents. By default, ~/.cache/recipe-run/data.
        on_device: Keep all tokens on the compute device, at four bytes each, and cut the batches there.
        field: For a JSON object that holds several lists, or a workbook with several sheets, the one to read.
        documents: Of each Megatron pair, use only the documents between these two shares of their number. Megatron's
            split `99,1` is `[0, 0.99]` for training and `[0.99, 1]` for validation.
    """

    needs_source = True
    free_on_resume = ("path", "rows", "vocab_size", "cache_dir", "on_device")
    void_options = (
        *VOID_BY_KIND_OF_FILE,
        Void(
            "text_unit",
            "field",
            "cache_dir",
            when=lambda options, recipe: _names_shards(options["path"]),
            reason="on token shards, which are read as they are. Remove it.",
        ),
    )

    def __init__(
        self,
        recipe: Recipe,
        mesh: Mesh,
        tokenizer: Any,
        path: InputPath | Annotated[list[InputPath], Field(min_length=1)] | None = None,
        sequence_length: PositiveInt = 1024,
        max_tokens: PositiveInt | None = None,
        validation_tokens: PositiveInt | None = None,
        vocab_size: PositiveInt | None = None,
        text_unit: Literal["line", "paragraph", "file"] = "file",
        cache_dir: Path | None = None,
        on_device: bool = False,
        field: str | None = None,
        documents: tuple[Share, Share] | None = None,
        rows: Rows | None = None,
    ) -> None:
        paths = [Path(item) for item in (path if isinstance(path, list) else [path]) if item]
        listing = FileListing(lambda file: file.suffix in SUFFIXES, f"token shards ({' '.join(SUFFIXES)})")
        shards = _shards_at(paths, listing)
        self.warnings, passed_over = listing.warnings, listing.summary
        if documents:
            if not shards:
                raise OptionError("documents", "is for Megatron's pairs, and path names text. Use validation_tokens.")
            shards = [stretch_of(shard, *documents) for shard in shards]
            if not any(shard.count for shard in shards):
                raise OptionError("documents", f"is {list(documents)}, which rounds to no document. Widen it.")
        elif not shards:
            options: dict[str, Any] = {"tokenizer": tokenizer, "train_on": "everything", "cache_dir": cache_dir}
            texts = ChatDataset(paths or None, field=field, text_unit=text_unit, rows=rows, **options)
            shards, self.warnings = [texts.examples.as_shard()], texts.warnings
            passed_over = texts.passed_over
            self.cache = texts.cache  # So that the tokens are not pruned while they are in use.
        total, vocab_size = sum(shard.count for shard in shards), vocab_size or _vocabulary_of(recipe, tokenizer)
        held = math.ceil((validation_tokens or 0) / sequence_length)
        available = (total - 1) // sequence_length - held
        if available < 1:
            option = "validation_tokens" if held and available + held > 0 else "sequence_length"
            raise OptionError(option, f"leaves no example to train on: the data has {total:,} tokens. Lower it.")
        count = min(available, math.ceil(max_tokens / sequence_length)) if max_tokens else available
        if max_tokens and count * sequence_length < max_tokens:
            self.warnings.append(
                f"max_tokens is {max_tokens:,}, and there are only {count * sequence_length:,} to teach."
            )
        super().__init__(shards, sequence_length, vocab_size, 0, count)
        self.held_out = Windows(shards, sequence_length, vocab_size, available, held) if held else None
        self.summary = f"{total:,} tokens give {count:,} examples that teach {sequence_length:,} each."
        self.summary += f" {held:,} more are held out for validation." * bool(held)
        self.summary += passed_over
        for part in filter(None, (self, self.held_out)):
            part.fingerprint  # noqa: B018 (a wrong token is to be found now, before the model loads)
            if on_device:
                part.keep_on(mesh.device)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if (shares := options.get("documents")) and shares[0] >= shares[1]:
            yield OptionError("documents", "must rise from its first share to its second, as in [0, 0.99].")
        loader = recipe.specs["dataloader"].options if "dataloader" in recipe.specs else {}
        others = [f"dataloader.{name}" for name in ("collate_fn", "pack_length", "num_workers") if loader.get(name)]
        others += ["distributed.cp_size"] * (recipe.axis_sizes["cp_size"] > 1)
        if options["on_device"] and others:
            yield OptionError(
                "on_device", f"cuts the batches itself, which leaves no place for {others[0]}. Remove one."
            )


def _shards_at(paths: Sequence[Path], listing: FileListing) -> list[Shard]:
    """Empty if they name documents."""
    found = [listing.files_at(path) for path in paths]
    files = [file for own in found for file in own if file.suffix in SUFFIXES]
    if not files:
        return []
    others = [file for own in found for file in own if file.suffix not in SUFFIXES]
    if others := others or [path for path, own in zip(paths, found, strict=True) if not own]:
        raise OptionError("path", f"names token shards, and also {some(map(str, others))}. Name only one kind.")
    # An index stands for its pair, which a pattern may name twice.
    shards = [file.with_suffix(".bin") if file.suffix == ".idx" else file for file in files]
    listing.excuse([*paths, *shards, *(file.with_suffix(".idx") for file in shards)])
    return [open_shard(file) for file in dict.fromkeys(shards)]


def _vocabulary_of(recipe: Recipe, tokenizer: Any) -> int | None:
    options = recipe.specs["model"].options
    config = options["config"] if isinstance(options.get("config"), dict) else {}
    return options.get("vocab_size") or config.get("vocab_size") or (len(tokenizer) if tokenizer else None)


def _names_shards(path: Path | list[Path] | None) -> bool:
    return path is not None and all(
        Path(own).suffix in SUFFIXES for own in (path if isinstance(path, list) else [path])
    )
