"""Finds out which rows of a model can be batched continuously: by what is known of it, and by a trial."""

import logging
from inspect import signature
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from recipe_components.lm.decoding.calling import CachedModel
from recipe_components.lm.decoding.continuous import ContinuousBatch
from recipe_components.lm.decoding.kv_cache import Past, RowSize
from recipe_components.lm.decoding.prefill import Costs, Prefill
from recipe_components.lm.decoding.rows import Row
from recipe_components.models.info import text_config
from recipe_engine import RecipeError, TrainingError
from recipe_engine.errors import first_line, is_out_of_memory
from recipe_engine.mesh import sent_to
from recipe_engine.rng import Generators

log = logging.getLogger(__name__)

# These keep a state where no row can be taken out of it.
_OWN_STATE = ("minimax", "recurrent_gemma", "rwkv", "xlstm")
# These give other logits for a token that they decode than for the same in a whole text.
_DECODE_OTHERWISE = ("git", "kosmos-2.5", "paligemma")
# These take no positions and need none.
_ALIBI = ("bloom", "mpt")
# Where a model has its own version of one of these, images may change how the later tokens are given to it.
_GENERATION_STEPS = (
    "generate",
    "prepare_inputs_for_generation",
    "_prepare_position_ids_for_generation",
    "_update_model_kwargs_for_generation",
)
# Each is a prompt and the two tokens after it. Two share a prefix, and the last joins when the first has left.
_TEXTS = [[4, 6, 5, 7, 3, 9, 8, 5], [4, 6, 5, 8, 9, 7, 6], [7, 5, 3], [9, 3, 8, 4, 7, 6, 5, 9, 4, 3]]
# As a share of the logits' spread. In 16 bits, a real model's rounding comes to 0.04, and a wrong mask to more than 1.
_TOLERANCE_IN_FP32, _TOLERANCE_IN_16_BITS = 5e-3, 0.3
_TRIAL_COSTS = Costs(call=2, most_per_call=64, most_per_round=64, least_shared=2)


class Finding(NamedTuple):
    """How a model can be batched.

    Attributes:
        objection: Why it needs static batches, if it does.
        may_pad: Whether a static batch may have rows of unlike length.
    """

    objection: str | None = None
    may_pad: bool = False
    shares_prefixes: bool = False
    row_size: RowSize = RowSize(0, [])


_found: WeakKeyDictionary[nn.Module, dict[str, Finding]] = WeakKeyDictionary()


def examine(model: CachedModel) -> Finding:
    """Each model is tried once. Ranks that share it must all ask."""
    found, precision = _found.setdefault(model.model, {}), model.mesh.precision
    if precision not in found:
        # Quantized arithmetic makes much of a small difference, and would hide whether the cache is sound.
        with Generators(model.mesh.device).preserved(), model.built.unrounded():
            found[precision] = _known_objection(model) or _try_out(model)
        if objection := found[precision].objection:
            log.info(f"generation: each batch of this model waits for its longest reply, because {objection}.")
    return found[precision]


def takes_media_once(model: Any, row: Row) -> bool:
    """Tell whether the row's images only stand in for some of its tokens, after which it is like any other row."""
    from transformers import GenerationMixin

    image = getattr(model.config, "image_token_id", None)
    is_usual = all(getattr(type(model), name, None) is getattr(GenerationMixin, name, 0) for name in _GENERATION_STEPS)
    is_per_token = any(isinstance(own, Tensor) and own.shape[:2] == (1, len(row.prompt)) for own in row.media.values())
    return is_usual and not is_per_token and image in row.prompt and row.prompt[-1] != image


def _known_objection(model: CachedModel) -> Finding | None:
    """Name what a trial in 16 bits might miss."""
    kind = text_config(model.model).model_type
    if kind in _OWN_STATE or not model.cache_name:
        return Finding("it keeps a state of its own")
    if model.model.config.model_type in _DECODE_OTHERWISE:
        return Finding("padding would change its replies")
    try:
        attends = model.new_cache().has_attention
    except (NotImplementedError, KeyError) as error:
        return Finding(first_line(error), may_pad=True)
    if attends and kind not in _ALIBI and "position_ids" not in signature(model.model.forward).parameters:
        return Finding("it cannot be told each row's position")
    return None


def _try_out(model: CachedModel) -> Finding:
    """Compare with the logits of whole texts, for which there is no cache."""
    width, mesh = max(map(len, _TEXTS)), model.mesh
    # Spread out, since the first tokens are often control tokens, on which a model makes much of any rounding.
    step = max(getattr(text_config(model.model), "vocab_size", 0) // 20, 1)
    texts = [[step * token for token in text] for text in _TEXTS]
    tokens = sent_to(torch.tensor([text + text[-1:] * (width - len(text)) for text in texts]), mesh.device)
    expected, tolerance = None, _TOLERANCE_IN_FP32 if mesh.dtype is torch.float32 else _TOLERANCE_IN_16_BITS
    for shares_prefixes in (True, False):
        try:
            if expected is None:
                expected = model.model(input_ids=tokens, use_cache=False).logits
            batch = ContinuousBatch(Prefill(model, shares_prefixes, _TRIAL_COSTS), len(_TEXTS))
            is_close = _difference(batch, texts, expected) <= tolerance
            is_right = (not shares_prefixes or _continues_state(model, batch.cache.past_of(0))) and is_close
            objection = None if is_right else "rows that join it get other logits"
        except Exception as error:  # Models have errors of every kind for what they do not expect.
            if is_out_of_memory(error) or isinstance(error, RecipeError | TrainingError):
                raise
            getattr(model.model, "reset_iter_state", lambda: None)()  # FSDP2 is still in the middle of that pass.
            objection = f"a trial of rows that join it fails ({first_line(error)})"
        objections = mesh.ranks.gather(objection) if mesh.splits_model else [objection]
        if not any(objections):
            return Finding(None, True, shares_prefixes, batch.cache.row_size())
    return Finding(next(filter(None, objections)))


def _continues_state(model: CachedModel, past: Past) -> bool:
    """The first Mamba's scan of several tokens starts from nothing, and a few logits may hardly show that."""
    if not (key := next((key for key in past.states if key[1] == "recurrent_states"), None)):
        return True
    cache = model.new_cache()
    cache.add([past, past._replace(states=past.states | {key: past.states[key] + 1000})])
    with model.without_head():
        model(cache, torch.tensor([_TEXTS[0][:2]] * 2), past.length + torch.arange(2).repeat(2, 1), {})
    usual, changed = (cache.past_of(row).states[key] for row in (0, 1))
    return bool((changed - usual).abs().max() > 0.1 * usual.abs().max())


def _difference(batch: ContinuousBatch, texts: list[list[int]], expected: Tensor) -> float:
    """Return the largest error of a token's logits, as a share of their spread."""
    rows = [Row(number, {"input_ids": torch.tensor([text[:-2]])}, 2) for number, text in enumerate(texts)]
    ours, theirs = [], []
    for joining in (rows[:-1], rows[-1:]):
        if batch.rows:
            batch.release(rows[0])
        batch.admit(joining)
        ours.append(batch.next_logits())
        for row in batch.rows:
            theirs.append(expected[row.number, row.length - 1])
            row.tokens.append(texts[row.number][row.length])
    # A model may rule tokens out with the lowest number that there is.
    found, wanted = (own.float().clamp(min=-1e4) for own in (torch.cat(ours), torch.stack(theirs)))
    return float(((found - wanted).std(1) / wanted.std(1).clamp(min=1e-6)).max())
