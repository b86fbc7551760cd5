"""Prompts the model as it trains."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import nn

from recipe_components.data.examples import BadRow, stop_tokens_of
from recipe_components.data.prompter import Prompter
from recipe_components.data.prompting import Prompting
from recipe_components.generation.attachments import read_image, read_tools_file
from recipe_components.generation.decoding import Decoder
from recipe_components.lm import GenerationSettings
from recipe_components.lm.generation import room_after
from recipe_components.loggers.samples import publish
from recipe_components.traits import CLASSIFIER, DENOISER, SEES_IMAGES
from recipe_engine import BaseRecipe, Callback, OptionError, Recipe, Sample
from recipe_engine.config.values import InputPath
from recipe_engine.declarations import DatasetInfo
from recipe_engine.errors import first_line
from recipe_engine.out_of_memory import is_out_of_memory
from recipe_engine.rng import derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImagePrompt:
    text: str
    image: InputPath

    def __str__(self) -> str:
        return f"[{Path(self.image).name}] {self.text}"


@dataclass(frozen=True)
class RowPrompt:
    row: dict[str, Any]

    def __str__(self) -> str:
        return json.dumps(self.row, ensure_ascii=False)


class SampleText(Callback):
    """Log the replies to fixed prompts whenever validation is due, even if the recipe has no validation set.

    The training is the same, bit for bit, as without it.

    Args:
        prompts: Each is a request, or text to continue for a model that is trained on plain text. It is put into the
            data's `format`. It may also be a mapping with a `row` like the data's or, for a model that sees images,
            with `text` and `image`.
        system: A system message to put before each. By default, the one that all of the data has.
        max_new_tokens: Where a reply is cut off.
        temperature: At 0, decoding is greedy. Above it, tokens are drawn, from the same seed each time.
        plain: Continue each prompt as it is, without the chat template.
        tools: A JSON file with the tools that the model may call.
    """

    conflicts: ClassVar = {
        DENOISER: "that model writes no text. Use callbacks.sample_images.",
        CLASSIFIER: "a classifier writes no text. Remove it, and try the result with `recipe-run generate`.",
    }

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        tokenizer: Any,
        processor: Any,
        prompts: Annotated[list[str | ImagePrompt | RowPrompt], Field(min_length=1)],
        system: str | None = None,
        max_new_tokens: PositiveInt = 64,
        temperature: NonNegativeFloat = 0.0,
        plain: bool = False,
        tools: InputPath | None = None,
        training_data: Any = None,
    ) -> None:
        if tokenizer is None:
            raise OptionError("", "needs a tokenizer, and the model has none. Name one in `tokenizer`.")
        self.prompts, self.max_new_tokens, self.temperature = prompts, max_new_tokens, temperature
        prompting = Prompting.of(recipe, DatasetInfo(training_data).prompt_style)
        prompter, self.context = Prompter(prompting, tokenizer, processor, plain), prompting.context
        self.is_plain, self.shown_tokens = prompter.is_plain, prompter.shown_tokens
        for option, value in {"system": system, "tools": tools}.items():
            if value is not None and self.is_plain:
                raise OptionError(option, "has no place in plain text, which is what this model is given. Remove it.")
        offered = read_tools_file(Path(tools)) if tools else None
        self.inputs = []
        for number, prompt in enumerate(prompts):
            try:
                images = [read_image(prompt.image)] if isinstance(prompt, ImagePrompt) else []
                given = (
                    prompt if isinstance(prompt, str) else prompt.row if isinstance(prompt, RowPrompt) else prompt.text
                )
                self.inputs.append(prompter.prompt(prompter.read(given, system, offered), images).inputs)
                room_after(self.inputs[-1]["input_ids"].shape[1], model, max_new_tokens)
            except BadRow as error:
                raise OptionError(f"prompts.{number}", f"cannot be used: {error}") from error

    def after_validation(self, run: BaseRecipe) -> None:
        if run.mesh.splits_model:  # Ranks that share a model must all run it.
            publish(run, run.step, self._samples(run))
        else:
            run.mesh.ranks.from_first(partial(self._publish_or_warn, run))

    def _publish_or_warn(self, run: BaseRecipe) -> None:
        """The run is worth more than its samples."""
        try:
            publish(run, run.step, self._samples(run))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            remedy = "Shorten their prompts, or lower max_new_tokens."
            log.warning(f"The samples of step {run.step} could not be made: {first_line(error)}. {remedy}")

    def _samples(self, run: BaseRecipe) -> list[Sample]:
        stops, context = stop_tokens_of(run.dataloader), self.context
        settings = GenerationSettings(self.max_new_tokens, self.temperature, stops, context=context)
        decoder, samples = Decoder(run.model, run.tokenizer, run.mesh, settings), []
        with run.generators.preserved():
            for number, (prompt, inputs) in enumerate(zip(self.prompts, self.inputs, strict=True)):
                run.generators.seed(derive_seed("sample", run.recipe.seed, number))
                samples.append(Sample(str(prompt), decoder.reply(inputs, self.is_plain, None, self.shown_tokens).text))
        return samples

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if recipe.axis_sizes["pp_size"] > 1:
            remedy = "Remove it, and try the checkpoints with `recipe-run generate RUN --step N`."
            yield OptionError("", f"cannot pass single tokens through the stages of distributed.pp_size. {remedy}")
        if "distributed" in recipe.specs and recipe.specs["distributed"].options.get("sequence_parallel"):
            yield OptionError("", "makes one token at a time, which cannot be shared out. Remove sequence_parallel.")
        if not recipe.provides(SEES_IMAGES) and any(isinstance(prompt, ImagePrompt) for prompt in options["prompts"]):
            yield OptionError("prompts", "has an image, and the model sees none. Give each prompt as text alone.")
