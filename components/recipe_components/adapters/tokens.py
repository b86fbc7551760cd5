"""The rows of new tokens as a part of an adapter, which its files hold as peft's trainable tokens."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.models.info import ModelInfo
from recipe_components.models.names import stock_name
from recipe_components.models.placement import home_of, value_of
from recipe_components.models.token_rows import TokenRows, token_rows
from recipe_components.models.wrappers import in_wrapper
from recipe_components.storage.shards import whole_for_setting
from recipe_components.storage.tensor_files import StoredTensor, on_demand
from recipe_engine import OptionError

KEY = "token_adapter.trainable_tokens_delta"


def take_rows(config: Any, model: Any) -> Mapping[str, Sequence[int]]:
    """Return the rows to train by layer, and take them out of the config, since peft would copy the whole table."""
    stored, config.trainable_token_indices = config.trainable_token_indices, None
    new, names = ModelInfo(model).new_rows, {module: name for name, module in model.named_modules()}
    if not stored:
        return new
    by_ending = stored if isinstance(stored, Mapping) else {names[model.get_input_embeddings()]: stored}
    endings = {f".{in_wrapper(model, key)}": ids for key, ids in by_ending.items()}
    if not all(set(ids) <= set(own) for ids in new.values() for own in endings.values()):
        remedy = "Merge it with `recipe-run export --merge`, and add the tokens to that model."
        raise OptionError("adapter_path", f"has rows for other tokens than tokenizer.add_tokens lists. {remedy}")
    return {name: ids for key, ids in endings.items() for name in names.values() if f".{name}".endswith(key)}


def attach_rows(model: Any, wanted: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    """Train these rows of the named layers, and of any that is tied to one. Return what peft's config is to say."""
    layers = {name: own for name, own in model.named_modules() if isinstance(own, nn.Embedding | nn.Linear)}
    by_name = {stock_name(name): name for name in layers if ".modules_to_save." not in name}
    attached: dict[Tensor, str] = {}
    for name, ids in wanted.items():
        weight = layers[by_name[name]].weight
        users = [own for own, layer in layers.items() if layer.weight is weight]
        if weight in attached or all(own.endswith(".original_module") for own in users):  # It is trained in full.
            continue
        if wrapped := [stock_name(own) for own in users if own != stock_name(own)]:
            remedy = f"Name {' and '.join(map(stock_name, users))} in modules_to_save and not as targets, or nowhere."
            raise OptionError("", f"cannot train new tokens' rows beside what it trains of {wrapped[0]}. {remedy}")
        if max(ids) >= len(weight):
            remedy = "List them in tokenizer.add_tokens, in their order there."
            raise OptionError("adapter_path", f"has tokens that this model lacks. {remedy}")
        rows, attached[weight] = TokenRows(ids, weight), users[0]
        for own in users:
            rows.attach(layers[own])
    return {name: rows.ids for name, rows in token_rows(model).items() if name in attached.values()}


@torch.no_grad()
def start_rows(model: nn.Module, device: torch.device) -> None:
    """Give the rows the values of those that they replace."""
    for name, rows in token_rows(model).items():
        if (weight := model.get_submodule(name)._parameters.get("weight")) is None:  # It is another stage's.
            continue
        if isinstance(home := home_of(weight), StoredTensor):
            values = torch.cat([home.rows(at, at + 1).read() for at in rows.ids]).to(weight.dtype)
        else:
            values = value_of(weight)[rows.ids]
        with whole_for_setting(rows, ["default"], device):
            rows.default.copy_(values)


def rows_by_key(model: nn.Module) -> dict[str, TokenRows]:
    """Return the rows by their keys in peft's file, which has tied ones under the embedding's name."""
    first_names = {rows: name for name, rows in reversed(token_rows(model).items())}
    return {f"{name}.{KEY}": rows for rows, name in first_names.items()}


def merged_tables(model: nn.Module) -> dict[str, StoredTensor]:
    """Return each embedding and head with its trained rows put in, by name. Tied names share one object."""
    weights: dict[str, Any] = {name: model.get_submodule(name).weight for name in token_rows(model)}
    merged = {
        rows: on_demand(partial(_merged, weights[name], rows), torch.float32, weights[name].shape)
        for name, rows in token_rows(model).items()
    }
    return {f"{name}.weight": merged[rows] for name, rows in token_rows(model).items()}


def _merged(weight: Tensor, rows: TokenRows) -> Tensor:
    table = value_of(weight).to(torch.float32, copy=True)
    table[rows.ids] = rows.default.detach().to(table)
    return table
