"""Takes back what a forward and backward pass leave behind, so that a step can be skipped or taken again."""

import torch
from torch import nn


class Rewind:
    """Rewinds the gradients, and the buffers that a model saves, such as a batch norm's running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        saved = model.state_dict(keep_vars=True).keys()
        self.names = [name for name, _ in model.named_buffers() if name in saved]
        self.mark()

    def mark(self) -> None:
        self.buffers = {name: self.model.get_buffer(name).clone() for name in self.names}

    def has_moved(self) -> bool:
        return any(not torch.equal(self.model.get_buffer(name), before) for name, before in self.buffers.items())

    def to_mark(self) -> None:
        self.model.zero_grad()
        self.restore_buffers()

    @torch.no_grad()
    def restore_buffers(self) -> None:
        for name, before in self.buffers.items():
            self.model.get_buffer(name).copy_(before)
