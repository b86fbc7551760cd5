"""Calls a transformers model with a cache of ours."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from recipe_components.building import BuiltModel
from recipe_components.lm.decoding import cpu_kernels
from recipe_components.lm.mirrors import with_mirrors
from recipe_components.models.blocks import plain_head, replaced_forward
from recipe_components.models.placement import is_offloaded
from recipe_components.trials import passes
from recipe_engine import Mesh
from recipe_engine.mesh import moved_to

if TYPE_CHECKING:
    from recipe_components.lm.decoding.kv_cache import RowCache

# transformers has called the argument by each of these names.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# A smaller model would not repay their compiling.
FEWEST_WEIGHTS_FOR_KERNELS = 10**7


class CachedModel:
    def __init__(self, model: Any, mesh: Mesh) -> None:
        self.model, self.mesh, self.built = model, mesh, BuiltModel.of(model)
        self.arguments = signature(model.forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.arguments), None)
        self.uses_cpu_kernels = _repays_cpu_kernels(model, mesh)
        self.linear_layers = [own for own in model.modules() if self.uses_cpu_kernels and _is_plain_linear(own)]

    def new_cache(self, most_rows: int = 0) -> "RowCache":
        """Return one for decoding so many rows, or by default for a single call."""
        from recipe_components.lm.decoding.kv_cache import SPARE_TOKENS, RowCache

        config = self.model.config
        return RowCache(config, most_rows, SPARE_TOKENS, self.uses_cpu_kernels) if most_rows else RowCache(config)

    def __call__(self, cache: "RowCache", tokens: Tensor, positions: Tensor, others: Mapping[str, Any]) -> Tensor:
        """Add the tokens to the cache, and return the logits after each row's last one."""
        assert self.cache_name
        optional = {"position_ids": positions, "logits_to_keep": 1}
        inputs = {"input_ids": tokens, **others} | {key: own for key, own in optional.items() if key in self.arguments}
        inputs = moved_to(with_mirrors(inputs, self.built), self.mesh.device)
        logits = self.model(**inputs, **{self.cache_name: cache}, use_cache=True, return_dict=True).logits
        cache.advance(tokens.shape[1])
        return logits[:, -1]

    @contextmanager
    def with_cpu_kernels(self) -> Iterator[None]:
        """Give ours to the linear layers that have torch's own forward."""
        layers = list(filter(_has_stock_forward, self.linear_layers))
        try:
            for layer in layers:
                vars(layer)["forward"] = partial(_linear_forward, layer)
            yield
        finally:
            for layer in layers:  # A method that was put back would keep the layer alive until the next collection.
                vars(layer).pop("forward", None)

    @contextmanager
    def without_head(self) -> Iterator[None]:
        """Give logits of zero, where none are wanted. The head may be large and on disk."""

        def zeros(hidden: Tensor) -> Tensor:
            assert head
            return hidden.new_zeros(len(hidden), 1, head.out_features)

        with ExitStack() as stack:
            if head := plain_head(self.model):
                stack.enter_context(replaced_forward(head, zeros))
            yield


def _repays_cpu_kernels(model: nn.Module, mesh: Mesh) -> bool:
    is_large = sum(parameter.numel() for parameter in model.parameters()) >= FEWEST_WEIGHTS_FOR_KERNELS
    return is_large and not mesh.splits_model and passes(cpu_kernels.DECODING, mesh.device, mesh.dtype)


def _is_plain_linear(module: nn.Module) -> bool:
    """A quantized weight may be a tensor of another library's class."""
    return type(module) is nn.Linear and (type(module.weight) is nn.Parameter or is_offloaded(module.weight))


def _has_stock_forward(layer: nn.Module) -> bool:
    return getattr(layer.forward, "__func__", None) is nn.Linear.forward


def _linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return cpu_kernels.linear(input, layer.weight, layer.bias)
