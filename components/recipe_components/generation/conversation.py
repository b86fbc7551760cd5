"""Prompts a model, once or in a chat."""

import logging
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from recipe_components.building import BuiltModel
from recipe_components.checkpoint.stored_run import StoredRun
from recipe_components.data.examples import BadRow
from recipe_components.data.json_files import parse_json
from recipe_components.data.prompter import Prompter
from recipe_components.generation.attachments import read_image, read_tools_file
from recipe_components.generation.choosing import Choice, Opened, if_memory_runs_out, open_model
from recipe_components.generation.decoding import Decoder
from recipe_components.generation.dialogue import Given, Speaker
from recipe_components.generation.labelling import label_of
from recipe_components.kernels.kernels import threads_within_quota
from recipe_components.lm import GenerationSettings
from recipe_engine import RecipeError
from recipe_engine.errors import printable
from recipe_engine.files import with_home
from recipe_engine.rng import Generators

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request(Choice):
    """The command's arguments."""

    prompt: str | None
    row: str | None
    tools: Path | None
    system: str | None
    image: Sequence[Path]
    plain: bool
    base: bool
    max_new_tokens: int
    temperature: float
    seed: int | None
    stop: Sequence[str] = ()


def generate(request: Request, run: StoredRun | None) -> None:
    if request.row is not None and request.prompt is not None:
        raise RecipeError("--row takes the place of --prompt. Give one of the two.")
    torch.set_num_threads(threads_within_quota())
    with ExitStack() as stack, _explained():
        models = open_model(request, run, stack)
        stack.enter_context(Generators(models.mesh.device).preserved())
        _check(request, models)
        images = [read_image(with_home(path)) for path in request.image]
        if models.is_classifier:
            model = models.trained()
            for prompt in _prompts(request, "Type a text to label"):
                print(label_of(prompt, model, models), flush=True)
        else:
            _converse(request, models, images)


def _check(request: Request, models: Opened) -> None:
    if models.tokenizer is None:
        raise RecipeError(f"{request.run} has no tokenizer, so it takes no text. Load the model in Python.")
    if models.takes_pairs:
        raise RecipeError("This classifier takes a pair of texts, and a prompt is one. Give it rows, with --data.")
    if request.image and models.processor is None:
        raise RecipeError(f"--image: the model of {request.run} sees no images. Leave it out.")
    for flag in ("system", "base", "temperature", "tools", "row", "stop") if models.is_classifier else ():
        if vars(request)[flag]:
            raise RecipeError(f"--{flag} is for a model that writes, and this is a classifier. Leave it out.")


def _converse(request: Request, models: Opened, images: Sequence[Any]) -> None:
    prompter = Prompter(models.prompting, models.tokenizer, models.processor, request.plain)
    for flag, value in {"system": request.system, "tools": request.tools}.items():
        if value is not None and prompter.is_plain:
            raise RecipeError(f"--{flag} has no place in plain text, which is what this model is given. Leave it out.")
    tools = read_tools_file(with_home(request.tools)) if request.tools else None
    given: Iterable[Given] = _prompts(request, "Type a text to continue" if prompter.is_plain else "Type a message")
    if request.row is not None:
        given = [_row(request.row)]
    speakers = _speakers(request, models, partial(Speaker, prompter, request.system, tools, images))
    seed = secrets.randbits(63) if request.seed is None else request.seed
    for number, message in enumerate(given):
        for name, speaker in speakers.items():
            if not (prompt := speaker.hear(message)):
                continue
            if request.base:
                print(f"--- {name}", flush=True)
            Generators(models.mesh.device).seed(seed + number)
            reply = speaker.answer(prompt, _show)
            print(flush=True)
            if reply.is_cut and not prompter.is_plain:
                log.info(f"The reply was cut off. --max-new-tokens is {request.max_new_tokens}.")
            elif speaker.awaited and request.prompt is None and request.row is None:
                log.info(f"The model has called {', '.join(speaker.awaited)}. Type each call's result, on a line.")


def _row(text: str) -> dict[str, Any]:
    if not isinstance(row := parse_json(text, "--row"), dict):
        raise BadRow('--row must be an object with the fields of a row of the data, such as {"question": "Why?"}.')
    return row


def _show(text: str) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def _speakers(request: Request, models: Opened, speaker: Callable[..., Speaker]) -> dict[str, Speaker]:
    stops, context = models.stop_tokens, models.prompting.context
    settings = GenerationSettings(request.max_new_tokens, request.temperature, stops, context=context)
    decoder = Decoder(models.trained(), models.tokenizer, models.mesh, settings, request.stop)
    if not request.base:
        return {"trained": speaker(decoder)}
    if (built := BuiltModel.of(decoder.model)).adapter_configs:
        return {"trained": speaker(decoder), "base": speaker(decoder, partial(built.adapter, None))}
    if not models.base:
        raise RecipeError(f"--base: {request.run} is a whole model, which does not hold its base. Name its run.")
    return {"trained": speaker(decoder), "base": speaker(replace(decoder, model=models.base()))}


def _prompts(request: Request, invitation: str) -> Iterator[str]:
    if request.prompt is not None:
        yield request.prompt
        return
    if is_typed := sys.stdin.isatty():
        log.info(f"{invitation}, and press Enter. Ctrl-D ends.")
    while True:
        print("> " * is_typed, end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError as error:
            raise BadRow("the text is not valid Unicode. Give it as UTF-8.") from error
        if not line:
            print(end="\n" * is_typed, file=sys.stderr)
            return
        if line.strip():
            yield line.rstrip("\r\n")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with if_memory_runs_out("Shorten the conversation, lower --max-new-tokens"):
            yield
    except BadRow as error:
        raise RecipeError(f"The prompt cannot be used: {error}") from error
