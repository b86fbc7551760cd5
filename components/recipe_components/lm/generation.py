"""Continues prompts token by token, in batches and with a KV cache."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components.data.examples import BadRow
from recipe_components.lm.decoding.measuring import MeasuringSampler
from recipe_components.lm.decoding.rows import GenerationSettings, Row
from recipe_components.lm.decoding.sampling import Sampler
from recipe_components.lm.decoding.scheduler import Scheduler
from recipe_components.lm.fused_attention import without_cudnn
from recipe_components.models.blocks import replaced_forward
from recipe_components.models.info import ModelInfo, head_of, position_limit, token_list
from recipe_components.models.placement import is_offloaded
from recipe_components.models.token_rows import rows_in
from recipe_components.storage.tensor_files import PIECE_ELEMENTS
from recipe_engine import Mesh
from recipe_engine.rng import Generators, derive_seed

# Token ids, or the model's arguments for one row, such as a processor makes of a text with images.
Prompt = Sequence[int] | Mapping[str, Any]


class Task(NamedTuple):
    """A prompt to continue.

    Attributes:
        seed: That of its draws. With None, they come from torch's global generator.
        is_complete: Gets the new tokens after each one, and tells whether the reply ends there.
    """

    prompt: Prompt
    seed: int | None = None
    is_complete: Callable[[list[int]], bool] | None = None


class _Pair(NamedTuple):
    tokens: list[int]
    is_cut: bool


class Completion(_Pair):
    """The new tokens, of which the last is the one that ended the reply, unless it was cut off.

    It unpacks as `tokens, is_cut`. `logprobs` and `entropies` have a number for each token if the settings ask.
    """

    logprobs: Sequence[float] = ()
    entropies: Sequence[float] = ()


def generate(model: nn.Module, mesh: Mesh, prompts: Sequence[Prompt], settings: GenerationSettings) -> list[Completion]:
    """Continue each prompt as it would be continued alone. Ranks that share a model must all make the same call."""
    seeds = [None if settings.seed is None else derive_seed(settings.seed, number) for number in range(len(prompts))]
    rows = list(_rows(model, map(Task, prompts, seeds), settings))
    draws_globally = bool(settings.temperature) and settings.seed is None
    are_ranks_alike = True
    if mesh.splits_model:
        is_own = draws_globally or any(row.media for row in rows)
        calls = mesh.ranks.gather(None if is_own else derive_seed(settings.seed, [row.prompt for row in rows]))
        are_ranks_alike = None not in calls and len(set(calls)) == 1
    by_length = sorted(rows, key=lambda row: (len(row.prompt), row.prompt))
    found = dict(_completed(model, mesh, by_length, settings, draws_globally, are_ranks_alike))
    return [found[number] for number in range(len(rows))]


def complete(model: nn.Module, mesh: Mesh, task: Task, settings: GenerationSettings) -> Completion:
    """Continue a single prompt."""
    ((_, completion),) = _completed(model, mesh, _rows(model, [task], settings), settings, task.seed is None)
    return completion


def completions(
    model: nn.Module, mesh: Mesh, tasks: Iterable[Task], settings: GenerationSettings
) -> Iterator[tuple[int, Completion]]:
    """Yield each completion as it is finished, with its task's number. Under sampling, each task needs a seed.

    Tasks are read about one batch ahead. An error in one is raised once all the tasks before it are done. Between two
    completions the model is as it was. Ranks that share it must all give the same tasks, and take all the completions.
    """
    return _completed(model, mesh, _rows(model, tasks, settings), settings, draws_globally=False)


def _rows(model: nn.Module, tasks: Iterable[Task], settings: GenerationSettings) -> Iterator[Row]:
    for number, (prompt, seed, is_complete) in enumerate(tasks):
        inputs = prompt if isinstance(prompt, Mapping) else {"input_ids": torch.as_tensor(prompt)[None]}
        if not (length := inputs["input_ids"].shape[1]):
            raise BadRow("the text has no tokens, so there is nothing to continue. Give it one at least.")
        yield Row(number, inputs, room_after(length, model, settings.max_new_tokens), seed, is_complete)


def _completed(
    model: nn.Module,
    mesh: Mesh,
    rows: Iterable[Row],
    settings: GenerationSettings,
    draws_globally: bool,
    are_ranks_alike: bool = True,
) -> Iterator[tuple[int, Completion]]:
    @contextmanager
    def generating() -> Iterator[None]:
        draws = nullcontext() if draws_globally else Generators(mesh.device).preserved()
        with draws, torch.no_grad(), head_in_tiles(model), mesh.autocast(), without_cudnn(), _at_rest(model):
            yield

    kind = MeasuringSampler if settings.logprobs else Sampler
    sampler = kind(model, mesh, replace(settings, stop_tokens=stop_tokens_for(model, settings.stop_tokens)))
    for row in Scheduler(sampler, generating, are_ranks_alike).finished_rows(rows):
        completion = Completion(row.tokens, not row.has_stopped)
        if row.measures:
            completion.logprobs, completion.entropies = zip(*row.measures, strict=True)
        yield row.number, completion


def stop_tokens_for(model: nn.Module, further: Collection[int | None]) -> list[int]:
    config = ModelInfo(model).generation_config
    own = token_list(config.eos_token_id if config else None)
    return sorted({token for token in (*own, *further) if token is not None})


def room_after(length: int, model: nn.Module, wanted: int) -> int:
    """Return how many of the wanted tokens can follow a prompt of this length."""
    if (positions := position_limit(model)) and length >= positions:
        raise BadRow(f"the text has {length:,} tokens, and the model only {positions:,} positions. Shorten it.")
    return min(wanted, positions - length) if positions else wanted


@contextmanager
def _at_rest(model: nn.Module) -> Iterator[None]:
    """Use evaluation mode, and undo what modules keep of their inputs, such as a rotation scaled to the length."""
    before = [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, attributes, buffers in before:
            vars(module).update(attributes)
            module._buffers.update(buffers)


@contextmanager
def head_in_tiles(model: nn.Module) -> Iterator[None]:
    """A plain call would read a swapped head whole, and it is larger than any block."""
    head = head_of(model)
    with ExitStack() as stack:
        for layer in head.modules() if head else ():
            if type(layer) is nn.Linear and is_offloaded(layer.weight):
                product, rows = partial(_product_in_tiles, layer), rows_in(layer)
                stack.enter_context(replaced_forward(layer, partial(rows.project, layer, product) if rows else product))
        yield


def _product_in_tiles(layer: nn.Linear, hidden: Tensor) -> Tensor:
    rows = max(PIECE_ELEMENTS // layer.in_features, 1)
    starts = range(0, layer.out_features, rows)
    logits = torch.cat([F.linear(hidden, layer.weight[start : start + rows]) for start in starts], -1)
    return logits if layer.bias is None else logits + layer.bias.to(logits.dtype)
