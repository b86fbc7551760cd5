"""SparseLoCo and DeMo: replicas exchange only the largest entries of their updates, and keep the rest for later."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from recipe_components.optim.base import Group, Share, UpdateRule
from recipe_components.optim.chunks import Chunks
from recipe_components.optim.messages import MessageForm
from recipe_components.optim.void import void_in_every_group
from recipe_components.parallel.wire import BYTES_SENT, wire_among_replicas
from recipe_engine import Mesh
from recipe_engine.config.traits import OWN_SYNC, SPLIT_MODEL
from recipe_engine.mesh import sent_to

Decay = Annotated[float, Field(ge=0, le=1)]
ChunkSize = Annotated[int, Field(ge=1, le=4096)]


class SparseLoCo(UpdateRule):
    """Step along the mean of the entries that the replicas send. It is meant as the `outer` of `LocalSteps`.

    Args:
        lr: It scales both what is kept and the step, so without `use_sign` the step goes with its square.
        weight_decay: Each weight shrinks by this times `lr` in a step.
        error_decay: The share of the unsent entries that is kept at each step.
        top_k: The entries that are sent of a whole tile. Smaller chunks send that share, or with `use_dct` as many.
        chunk_size: The longest side of a tile.
        momentum: Of the mean that the ranks have exchanged. At 0, there is none.
        nesterov: Step along that momentum as it will be at the next step.
        use_dct: Choose among a chunk's cosine frequencies.
        use_sign: Step by the sign of the mean.
        use_quantization: Send codes in place of values.
        quantization_bins: The number of codes. 4 makes two bits.
        quantization_range: How many standard deviations they cover together.
    """

    provides = (OWN_SYNC,)
    conflicts: ClassVar = {SPLIT_MODEL: "it cuts its tiles from whole weights. Use dp_replicate_size."}
    void_options = (
        void_in_every_group(
            "nesterov", when=lambda group: not group["momentum"], reason="when momentum is 0. Set that, or remove this."
        ),
        void_in_every_group(
            "quantization_bins",
            "quantization_range",
            when=lambda group: not group["use_quantization"],
            reason="without use_quantization. Set that too, or remove this.",
        ),
    )

    def __init__(
        self,
        params: Iterable[Any],
        mesh: Mesh | None = None,
        lr: NonNegativeFloat = 1.0,
        weight_decay: NonNegativeFloat = 0.0,
        error_decay: Decay = 0.999,
        top_k: PositiveInt = 32,
        chunk_size: ChunkSize = 64,
        momentum: Share = 0.0,
        nesterov: bool = False,
        use_dct: bool = False,
        use_sign: bool = False,
        use_quantization: bool = False,
        quantization_bins: Annotated[int, Field(ge=2, le=256)] = 256,
        quantization_range: PositiveFloat = 6.0,
    ) -> None:
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"error_decay": error_decay, "top_k": top_k, "chunk_size": chunk_size, "use_dct": use_dct}
        defaults |= {"use_sign": use_sign, "use_quantization": use_quantization}
        defaults |= {"quantization_bins": quantization_bins, "quantization_range": quantization_range}
        super().__init__(params, defaults)
        self.wire = wire_among_replicas(mesh)

    def update(self) -> None:
        members = list(self.members())
        messages = [self._message(*member) for member in members]
        # One exchange for all, because on a slow link each costs a round trip.
        everyones = self.wire.gather(torch.cat(messages)) if self.wire else [torch.cat(messages)]
        is_sent = [parameter.grad is not None for parameter, _ in members]
        if self.wire and not all(is_sent):  # One look at the device, for the first byte of each message.
            starts = sent_to(torch.tensor([0, *map(len, messages[:-1])]).cumsum(0), messages[0].device)
            is_sent = torch.stack([own[starts] for own in everyones]).any(0).tolist()
        by_rank = [own.split(list(map(len, messages))) for own in everyones]
        for (parameter, group), has_sender, *theirs in zip(members, is_sent, *by_rank, strict=True):
            if has_sender:
                self._apply(parameter, group, theirs)

    def take_figures(self) -> dict[str, int]:
        return {BYTES_SENT: self.wire.take_count() if self.wire else 0}

    def _message(self, parameter: Tensor, group: Group) -> Tensor:
        """Make a parameter's message, whose first byte tells whether this rank has a gradient."""
        chunks, form = _plan(parameter, group)
        if parameter.grad is None:
            return parameter.new_zeros(1 + sum(form.sizes), dtype=torch.uint8)
        unsent = self.per_weight(parameter, "error")
        rows = chunks.cut(unsent.mul_(group["error_decay"]).add_(parameter.grad, alpha=group["lr"]))
        positions = rows.abs().topk(form.kept, sorted=False).indices
        message = form.write(positions, rows.gather(1, positions))
        # As the others will read it, so that the error of quantization is sent later too.
        unsent.sub_(chunks.joined(torch.zeros_like(rows).scatter_(1, *form.read(message))))
        return torch.cat([message.new_ones(1), message])

    def _apply(self, parameter: Tensor, group: Group, messages: Sequence[Tensor]) -> None:
        chunks, form = _plan(parameter, group)
        total, senders = parameter.new_zeros(2, chunks.count, chunks.length, dtype=torch.float32)
        for message in messages:  # By rank, so that all get the same bits. One with no gradient adds zeros.
            positions, values = form.read(message[1:])
            total.scatter_add_(1, positions, values)
            senders.scatter_add_(1, positions, message[0].float().expand_as(values))
        direction = chunks.joined(total.div_(senders.clamp_(min=1)))
        if group["use_sign"]:
            direction = direction.sign()
        if group["momentum"]:
            velocity = self.per_weight(parameter, "momentum").mul_(group["momentum"]).add_(direction)
            direction = direction.add(velocity, alpha=group["momentum"]) if group["nesterov"] else velocity
        parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])


class DeMo(SparseLoCo):
    """Step by the sign of the largest cosine frequencies of each replica's momentum, exchanged at every step.

    Its options are those of `SparseLoCo`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        mesh: Mesh | None = None,
        lr: NonNegativeFloat = 1e-3,
        weight_decay: NonNegativeFloat = 0.0,
        error_decay: Decay = 0.999,
        top_k: PositiveInt = 32,
        chunk_size: ChunkSize = 64,
    ) -> None:
        super().__init__(params, mesh, lr, weight_decay, error_decay, top_k, chunk_size, use_dct=True, use_sign=True)


def _plan(parameter: Tensor, group: Group) -> tuple[Chunks, MessageForm]:
    chunks = Chunks(parameter.shape, group["chunk_size"], group["use_dct"])
    wanted = group["top_k"] if group["use_dct"] else round(chunks.length * group["top_k"] / group["chunk_size"] ** 2)
    bins = group["quantization_bins"] if group["use_quantization"] else None
    kept = min(max(wanted, 1), chunks.length)
    return chunks, MessageForm(chunks.count, chunks.length, kept, bins, group["quantization_range"])
