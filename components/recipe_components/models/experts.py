"""Runs fused experts one matrix product at a time, so that a product can have an adapter, or a packed weight."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components.models.weights import Form
from recipe_engine.mesh import arithmetic_dtype


@dataclass
class Groups:
    """Rows that are sorted by expert: how many each has.

    Attributes:
        first: The number, among all of the layer's experts, of the first one here.
    """

    counts: Tensor
    first: int = 0

    @cached_property
    def sizes(self) -> list[int]:
        """The counts on the host, for which a GPU must be waited for."""
        return self.counts.tolist()

    @cached_property
    def ends(self) -> Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)


def grouped_product(rows: Tensor, stack: Tensor, groups: Groups) -> Tensor:
    """Multiply each expert's rows by its matrix in `stack`, which is experts x inputs x outputs."""
    has_kernel = rows.is_cpu or (rows.is_cuda and torch.cuda.get_device_capability(rows.device) >= (8, 0))
    if has_kernel and not any(size * rows.itemsize % 16 for size in stack.shape[1:]):
        return F.grouped_mm(rows.contiguous(), stack, offs=groups.ends)
    return torch.cat([own @ matrix for own, matrix in zip(rows.split(groups.sizes), stack, strict=True)])


def expert_stacks(model: nn.Module, prefix: str = "") -> dict[str, nn.Parameter]:
    """Find the parameters that hold a matrix for each expert, by name."""
    return {
        f"{path}.{name}": parameter
        for path, module in model.named_modules(prefix=prefix)
        if type(module).__name__.endswith("Experts")
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 or name in packed_stacks(module)
    }


def packed_stacks(module: nn.Module) -> dict[str, Form]:
    return runner.packed if (runner := runner_of(module)) else {}


def can_run(module: nn.Module) -> bool:
    """Tell whether we know what these experts compute."""
    return _way_of(module) is not None


def take_over(module: Any) -> "Experts":
    """From now on the experts are run here."""
    if not (runner := runner_of(module)):
        runner = module.forward = Experts(module)
    return runner


def runner_of(module: nn.Module) -> "Experts | None":
    return module.forward if isinstance(module.forward, Experts) else None


class Experts:
    """Stands in for the `forward` of a module with fused experts.

    Attributes:
        packed: The form of each stack that is held as a row of bytes for each expert.
        updates: For a stack, what gives the term to add to its product, or None if there is none.
        first: The number of the module's first expert, if other ranks hold the rest.
    """

    def __init__(self, module: Any) -> None:
        self.module, self.way = module, _way_of(module)
        self.signature = inspect.signature(module.forward)
        self.is_transposed = self.way is _every_token or getattr(module, "is_transposed", False)
        self.packed: dict[str, Form] = {}
        self.updates: dict[str, Callable[[Tensor, Groups], Tensor | None]] = {}
        self.first = 0

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        assert self.way
        return self.way(self, *self.signature.bind(*args, **kwargs).args)

    def product(self, name: str, rows: Tensor, groups: Groups) -> Tensor:
        stack, rows = getattr(self.module, name), rows.to(arithmetic_dtype(rows))
        if form := self.packed.get(name):
            output = _PackedProduct.apply(rows, stack, form, groups.sizes, self.is_transposed)
        else:
            output = grouped_product(rows, (stack if self.is_transposed else stack.mT).to(rows.dtype), groups)
        update = self.updates[name](rows, groups) if name in self.updates else None
        return output if update is None else output + update


def _way_of(module: nn.Module) -> Callable[..., Tensor] | None:
    """transformers marks the experts that follow its common interface with `has_gate`. Two families do not."""
    others: dict[str, Any] = {"Llama4TextExperts": _every_token, "JetMoeParallelExperts": _one_product}
    return _routed if hasattr(module, "has_gate") else others.get(type(module).__name__)


def _routed(experts: Experts, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    module = experts.module
    chosen, order = choices.flatten().sort(stable=True)
    counts = chosen.new_zeros(module.num_experts).index_add_(0, chosen, torch.ones_like(chosen))
    groups = Groups(counts, experts.first)

    def projected(name: str, rows: Tensor) -> Tensor:
        output = experts.product(name, rows, groups)
        if not module.has_bias:
            return output
        return output + getattr(module, f"{name}_bias").index_select(0, chosen).to(output.dtype)

    rows = hidden.index_select(0, order // choices.shape[-1])
    if module.has_gate:
        rows = projected("down_proj", module._apply_gate(projected("gate_up_proj", rows)))
    else:
        rows = projected("down_proj", module.act_fn(projected("up_proj", rows)))
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, chosen)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(*choices.shape, -1)
    return (by_token * weights[..., None]).sum(1).to(hidden.dtype)


def _every_token(experts: Experts, hidden: Tensor) -> Tensor:
    """Llama 4 hands each expert every token, as zeros where it was not chosen. Those give zeros, and are skipped."""
    count = experts.module.num_experts
    places = hidden.any(1).nonzero()[:, 0]
    groups = Groups(torch.bincount(places // (len(hidden) // count), minlength=count))
    gate, up = experts.product("gate_up_proj", hidden.index_select(0, places), groups).chunk(2, 1)
    rows = experts.product("down_proj", experts.module.act_fn(gate) * up, groups)
    return rows.new_zeros(hidden.shape).index_copy_(0, places, rows)


def _one_product(experts: Experts, rows: Tensor, sizes: list[int]) -> Tensor:
    """JetMoE sorts the rows itself."""
    return experts.product("weight", rows, Groups(torch.tensor(sizes, device=rows.device)))


class _PackedProduct(torch.autograd.Function):
    """Unpacks one expert at a time, and only those that have rows. The backward pass does so again."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, form: Form, sizes: list[int], is_transposed: bool) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.settings = form, sizes, not is_transposed
        return _through_packed(rows, packed, form, sizes, is_transposed)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _through_packed(gradient, *ctx.saved_tensors, *ctx.settings), None, None, None, None


def _through_packed(rows: Tensor, packed: Tensor, form: Form, sizes: list[int], is_transposed: bool) -> Tensor:
    output = rows.new_empty(len(rows), form.shape[2 if is_transposed else 1])
    for own, result, codes in zip(rows.split(sizes), output.split(sizes), packed, strict=True):
        if len(own):
            matrix = form.packing.unpack(codes, (form.shape[1], form.shape[2]), rows.dtype)
            torch.mm(own, matrix if is_transposed else matrix.T, out=result)
    return output
