"""Whether a model can read the tokens of its data, and can learn to end its replies."""

import json
import logging
from collections.abc import Sized
from typing import Any

import torch
from torch import nn

from recipe_components.data.info import TokenDatasetInfo
from recipe_components.models.info import head_of, text_config
from recipe_components.models.names import stock_name
from recipe_components.models.new_tokens import TokenizerInfo, unknown_token
from recipe_components.models.token_rows import rows_in
from recipe_components.models.weights import Weights
from recipe_engine.declarations import DatasetInfo

log = logging.getLogger(__name__)

# The row of <|im_end|> lies 0.015 of its length from another in SmolLM2-135M, which LoRA cannot teach to stop,
# and 0.14 in its Instruct model.
_ALIKE = 0.04


def check_vocabulary(model: nn.Module, tokenizer: Any, data: Any) -> None:
    """Many tokenizers have a few tokens that their model lacks, which matters only if the data has one."""
    rows, find = getattr(text_config(model), "vocab_size", None), TokenDatasetInfo(data).highest_token
    if rows and find and isinstance(tokenizer, Sized) and len(tokenizer) > rows and (highest := find()) >= rows:
        raise unknown_token(highest, rows, tokenizer)


def warn_of_untrained_stops(model: nn.Module, weights: Weights, tokenizer: Any, data: Any) -> None:
    """Control tokens that pretraining never saw end with all but one row, so a frozen head cannot tell them apart."""
    stops, head = DatasetInfo(data).stop_tokens, head_of(model)
    if not stops or head is None or any(own.requires_grad for own in _own_parameters(head)):
        return
    name = stock_name(next(f"{name}.weight" for name, module in model.named_modules() if module is head))
    if not (table := weights.locate(name) if name in weights else None):
        return
    added = [token for token in TokenizerInfo(tokenizer).added_tokens_decoder if token < table.shape[0]]
    trained = rows.ids if (rows := rows_in(head)) else ()
    for stop in (token for token in stops if token in added and token not in trained):
        own, others = table.rows(stop, stop + 1).read().float(), (token for token in added if token != stop)
        if any(torch.dist(table.rows(at, at + 1).read().float(), own) <= _ALIKE * own.norm() for at in others):
            text = json.dumps(tokenizer.convert_ids_to_tokens(stop), ensure_ascii=False)
            log.warning(
                f"Replies end with {text}, but the model's frozen row for it is all but that of another token, so it "
                f"may never learn to stop. To train that row, set tokenizer.add_tokens to [{text}]."
            )


def _own_parameters(head: nn.Module) -> list[nn.Parameter]:
    return [own for name, own in head.named_parameters() if not name.startswith("lora_rows.")]
