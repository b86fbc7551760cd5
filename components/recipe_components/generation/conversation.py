"""Prompts a stored run's model, once or in a chat."""

import json
import logging
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from recipe_components.building import BuiltModel
from recipe_components.checkpoint.manifest import read_manifest
from recipe_components.checkpoint.store import step_of
from recipe_components.checkpoint.stored_run import StoredRun
from recipe_components.data.examples import BadRow
from recipe_components.data.json_files import parse_json
from recipe_components.data.prompting import Prompting
from recipe_components.generation.attachments import read_image, read_tools_file
from recipe_components.generation.decoding import Decoder
from recipe_components.generation.dialogue import Given, Speaker
from recipe_components.generation.labelling import check_labelling, label_of
from recipe_components.generation.loading import RunModels
from recipe_components.generation.prompting import Prompter
from recipe_components.kernels.kernels import threads_within_quota
from recipe_components.lm import GenerationSettings
from recipe_components.traits import CLASSIFIER, DENOISER, SEES_IMAGES
from recipe_engine import Recipe, RecipeError, TrainingError
from recipe_engine.errors import first_line, printable
from recipe_engine.mesh import choose_mesh
from recipe_engine.out_of_memory import is_out_of_memory
from recipe_engine.rng import Generators

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The command's arguments."""

    run: Path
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
    step: str | None
    device: str | None


def generate(request: Request) -> None:
    named = request.run.expanduser().resolve()
    is_result = named.name == "model" and (named.parent / "summary.json").is_file()
    run = StoredRun(named.parent if is_result else request.run)
    recipe = run.recipe
    _check(request, recipe)
    checkpoint = _checkpoint(request, run)
    mesh = choose_mesh(request.device or recipe.device, recipe.precision)
    torch.set_num_threads(threads_within_quota())
    with ExitStack() as stack, _explained(), Generators(mesh.device).preserved():
        images = [read_image(path.expanduser()) for path in request.image]
        models = RunModels(run, mesh, stack)
        if models.tokenizer is None:
            raise RecipeError(f"{request.run} has no tokenizer, so it takes no text. Load its model/ in Python.")
        if recipe.provides(CLASSIFIER):
            model = models.trained(checkpoint)
            for prompt in _prompts(request, "Type a text to label"):
                print(label_of(prompt, model, models), flush=True)
        else:
            _converse(request, models, checkpoint, images)


def _check(request: Request, recipe: Recipe) -> None:
    if request.row is not None and request.prompt is not None:
        raise RecipeError("--row takes the place of --prompt. Give one of the two.")
    if recipe.provides(DENOISER):
        raise RecipeError(
            f"{request.run} trained a diffusion model, which writes no text. Load its model/ with diffusers, "
            "or have it draw while it trains, with callbacks.sample_images."
        )
    if request.image and not recipe.provides(SEES_IMAGES):
        raise RecipeError(f"--image: the model of {request.run} sees no images. Leave it out.")
    if recipe.provides(CLASSIFIER):
        for_text = ("system", "base", "temperature", "tools", "row")
        check_labelling(recipe, [flag for flag, value in asdict(request).items() if value and flag in for_text])


def _checkpoint(request: Request, run: StoredRun) -> Path | None:
    """Return the checkpoint to use, or None for the result in model/."""
    if request.step is not None or run.named_checkpoint:
        return run.checkpoint(request.step)
    saved, status = run.store.saved(), run.summary.get("status")
    if run.result.is_dir():
        if saved and status in ("running", "failed"):
            log.warning(f"model/ is from an earlier stop. For the newest weights: --step {step_of(saved[-1].name)}")
        return None
    if saved:
        remedy = f"Try its newest checkpoint with --step {step_of(saved[-1].name)}."
    else:
        remedy = f"Let it finish, or train it with: recipe-run {request.run / 'recipe.yaml'}"
    raise RecipeError(f"{request.run} has no result yet: model/ is written when a run finishes or stops. {remedy}")


def _converse(request: Request, models: RunModels, checkpoint: Path | None, images: Sequence[Any]) -> None:
    style = models.run.summary.get("prompt_style", {})
    prompter = Prompter(Prompting.of(models.recipe, style), models.tokenizer, models.processor, request.plain)
    for flag, value in {"system": request.system, "tools": request.tools}.items():
        if value is not None and prompter.is_plain:
            raise RecipeError(f"--{flag} has no place in plain text, which is what this model is given. Leave it out.")
    tools = read_tools_file(request.tools.expanduser()) if request.tools else None
    given: Iterable[Given] = _prompts(request, "Type a text to continue" if prompter.is_plain else "Type a message")
    if request.row is not None:
        given = [_row(request.row)]
    speakers = _speakers(request, models, checkpoint, partial(Speaker, prompter, request.system, tools, images))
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


def _speakers(
    request: Request, models: RunModels, checkpoint: Path | None, speaker: Callable[..., Speaker]
) -> dict[str, Speaker]:
    stops, context = _stop_tokens(models.run, checkpoint), Prompting.of(models.recipe, {}).context
    settings = GenerationSettings(request.max_new_tokens, request.temperature, stops, context=context)
    decoder = Decoder(models.trained(checkpoint), models.tokenizer, models.mesh, settings)
    if not request.base:
        return {"trained": speaker(decoder)}
    if (built := BuiltModel.of(decoder.model)).adapter_configs:
        return {"trained": speaker(decoder), "base": speaker(decoder, partial(built.adapter, None))}
    return {"trained": speaker(decoder), "base": speaker(replace(decoder, model=models.base()))}


def _stop_tokens(run: StoredRun, checkpoint: Path | None) -> list[int]:
    """A checkpoint lists the stop tokens of the data, and so does the result if its model is one of transformers'."""
    tokens = [
        token
        for path in ([checkpoint] if checkpoint else run.store.saved()[-1:])
        for token in read_manifest(path).get("stop_tokens", ())
    ]
    path = run.result / "generation_config.json"
    try:
        own = json.loads(path.read_text(encoding="utf-8")).get("eos_token_id") if path.is_file() else None
    except (OSError, ValueError) as error:
        raise RecipeError(f"{path} cannot be read: {first_line(error)}. Restore or delete it.") from error
    return tokens + ([own] if isinstance(own, int) else own or [])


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
        yield
    except BadRow as error:
        raise RecipeError(f"The prompt cannot be used: {error}") from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Shorten the conversation, lower --max-new-tokens, or choose another --device."
        raise TrainingError(f"Memory ran out: {first_line(error)[:200]}. {remedy}") from error
