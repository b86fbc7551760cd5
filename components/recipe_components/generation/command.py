"""What `recipe-run generate` does."""

import json
import logging
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from recipe_components.adapters.files import has_adapter
from recipe_components.checkpoint.export_command import choose_checkpoint, read_recipe, run_folder_of
from recipe_components.checkpoint.manifest import read_manifest
from recipe_components.checkpoint.shelf import Shelf, step_of
from recipe_components.classification.dataset import CLASSIFIER
from recipe_components.data.examples import BadRow
from recipe_components.diffusion.traits import DENOISER
from recipe_components.generation.decoding import Decoder, context_of
from recipe_components.generation.labelling import check_labelling, label_of
from recipe_components.generation.loading import RunModels, adapter_off
from recipe_components.generation.prompting import Message, Prompter, read_image
from recipe_components.kernels.kernels import threads_within_quota
from recipe_components.models.processors import SEES_IMAGES
from recipe_engine.config.spec import Recipe
from recipe_engine.errors import RecipeError, TrainingError, first_line
from recipe_engine.mesh import choose_mesh
from recipe_engine.out_of_memory import is_out_of_memory
from recipe_engine.rng import Generators

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The command's arguments."""

    run: Path
    prompt: str | None
    system: str | None
    image: Sequence[Path]
    plain: bool
    base: bool
    max_new_tokens: int
    temperature: float
    seed: int | None
    step: str | None
    device: str | None


@dataclass
class _Speaker:
    """One model's side of the conversation. Each goes on from its own replies."""

    name: str
    decoder: Decoder
    history: list[Message]
    turn: Callable[[], AbstractContextManager[Any]] = field(default=nullcontext)


def generate(**arguments: Any) -> None:
    request = Request(**arguments)
    source = request.run.expanduser().resolve()
    source = source.parent if source.name == "model" and (source.parent / "summary.json").is_file() else source
    folder = run_folder_of(source, request.run)
    recipe = read_recipe(folder)
    _check(request, recipe)
    checkpoint = _checkpoint(request, source, folder, recipe)
    mesh = choose_mesh(request.device or recipe.device, recipe.precision)
    torch.set_num_threads(threads_within_quota())
    with ExitStack() as stack, _explained(), Generators(mesh.device).preserved():
        images = [read_image(path.expanduser()) for path in request.image]
        models = RunModels(recipe, folder, mesh, stack)
        if models.tokenizer is None:
            raise RecipeError(f"{request.run} has no tokenizer, so it takes no text. Load its model/ in Python.")
        if recipe.provides(CLASSIFIER):
            model = models.trained(checkpoint)
            for prompt in _prompts(request, "Type a text to label"):
                print(label_of(prompt, model, models), flush=True)
        else:
            _converse(request, models, checkpoint, images)


def _check(request: Request, recipe: Recipe) -> None:
    if recipe.provides(DENOISER):
        raise RecipeError(
            f"{request.run} trained a diffusion model, which writes no text. Load its model/ with diffusers, "
            "or have it draw while it trains, with callbacks.sample_images."
        )
    if request.image and not recipe.provides(SEES_IMAGES):
        raise RecipeError(f"--image: the model of {request.run} sees no images. Leave it out.")
    if recipe.provides(CLASSIFIER):
        check_labelling(recipe, [flag for flag in ("system", "base", "temperature") if getattr(request, flag)])


def _checkpoint(request: Request, source: Path, folder: Path, recipe: Recipe) -> Path | None:
    """None for the result."""
    if request.step is not None and source != folder:
        raise RecipeError(f"--step: {request.run} is a checkpoint already. Name the run's folder, or leave it out.")
    if request.step is not None or source != folder:
        return choose_checkpoint(source, request.step, recipe)
    saved, status = Shelf(folder).saved(), json.loads((folder / "summary.json").read_bytes()).get("status")
    if (folder / "model").is_dir():
        if saved and status in ("running", "failed"):
            log.warning(f"model/ is from an earlier stop. For the newest weights: --step {step_of(saved[-1].name)}")
        return None
    if saved:
        remedy = f"Try its newest checkpoint with --step {step_of(saved[-1].name)}."
    else:
        remedy = f"Let it finish, or train it with: recipe-run {request.run / 'recipe.yaml'}"
    raise RecipeError(f"{request.run} has no result yet: model/ is written when a run finishes or stops. {remedy}")


def _converse(request: Request, models: RunModels, checkpoint: Path | None, images: Sequence[Any]) -> None:
    prompter = Prompter(models.recipe, models.tokenizer, models.processor, request.plain)
    if request.system is not None and prompter.is_plain:
        raise RecipeError("--system has no place in plain text, which is what this model is given. Leave it out.")
    speakers = _speakers(request, models, checkpoint)
    seed = secrets.randbits(63) if request.seed is None else request.seed
    invitation = "Type a text to continue" if prompter.is_plain else "Type a message"
    for number, prompt in enumerate(_prompts(request, invitation)):
        for speaker in speakers:
            messages = [*speaker.history, {"role": "user", "content": prompt}]
            inputs = prompter.inputs(messages, images)
            if request.base:
                print(f"--- {speaker.name}", flush=True)
            Generators(models.mesh.device).seed(seed + number)
            with speaker.turn():
                reply = speaker.decoder.reply(inputs, prompter.is_plain, partial(print, end="", flush=True))
            print(flush=True)
            if not prompter.is_plain:
                speaker.history = [*messages, {"role": "assistant", "content": reply.text}]
                if reply.is_cut:
                    log.info(f"The reply was cut off. --max-new-tokens is {request.max_new_tokens}.")


def _speakers(request: Request, models: RunModels, checkpoint: Path | None) -> list[_Speaker]:
    opening = [] if request.system is None else [{"role": "system", "content": request.system}]
    settings = _stop_tokens(models.folder, checkpoint), request.max_new_tokens, request.temperature

    def speaker(name: str, model: Any) -> _Speaker:
        decoder = Decoder(model, models.tokenizer, models.mesh, *settings, context_of(models.recipe))
        return _Speaker(name, decoder, opening)

    trained = speaker("trained", model := models.trained(checkpoint))
    if not request.base:
        return [trained]
    if not has_adapter(model):
        return [trained, speaker("base", models.base())]
    return [trained, _Speaker("base", trained.decoder, opening, partial(adapter_off, model))]


def _stop_tokens(folder: Path, checkpoint: Path | None) -> list[int]:
    """A checkpoint lists those that were taught, and so does the result if its model is one of transformers'."""
    tokens = [
        token
        for path in ([checkpoint] if checkpoint else Shelf(folder).saved()[-1:])
        for token in read_manifest(path).get("stop_tokens", ())
    ]
    path = folder / "model" / "generation_config.json"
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
