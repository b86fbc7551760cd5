"""Components that act differently on each rank."""

import json
import os
import signal
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch.distributed import distributed_c10d

from recipe_components.lm import GenerationSettings
from recipe_components.lm.generation import generate
from recipe_components.objectives import NextToken
from recipe_components.parallel import gradient_sum
from recipe_components.parallel.wire import Wire
from recipe_components.quantization import FP8
from recipe_components.storage.tensor_files import TensorFile
from recipe_engine import Callback, Stage, Transform
from recipe_engine.mesh import local_part


class OnOneRank(Callback):
    """With `once`, it leaves that file behind and does nothing if it is there."""

    def __init__(
        self, does: Literal["stop", "save", "signal", "die", "raise", "hang"], step: int = 2, once: Path | None = None
    ):
        self.does, self.step, self.once = does, step, once

    def before_step(self, run):
        if run.step != self.step or run.mesh.ranks.rank != 1 or (self.once and self.once.exists()):
            return
        if self.once:
            self.once.touch()
        {
            "stop": lambda: run.step_scheduler.stop("rank 1 has had enough"),
            "save": lambda: run.step_scheduler.request("save"),
            "signal": lambda: os.kill(os.getpid(), signal.SIGUSR1),
            "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "raise": lambda: 1 / 0,
            "hang": lambda: time.sleep(300),
        }[self.does]()


class StopsLate(Callback):
    def before_save(self, run):
        if run.mesh.ranks.rank == 1:
            run.step_scheduler.stop("a signal came just now")


class Draws(NextToken):
    """Counts the micro-batches for which the ranks have drawn different numbers."""

    def prepare(self, batch):
        inputs, target = super().prepare(batch)
        draws = self.mesh.ranks.gather(float(torch.rand(())))
        return inputs, target | {"differ": len(set(draws)) - 1}

    def loss(self, output, target):
        loss, sums = super().loss(output, target)
        return loss, sums | {"num_differing": target["differ"]}


class OwnState(Callback):
    """Logs a figure that every rank adds its own draws to."""

    total = 0.0

    def after_step(self, run):
        self.total += float(torch.rand(()))
        run.metrics.record({"own/totals": str(run.mesh.ranks.gather(self.total))})

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Accounts(Transform, Callback):
    """Puts in the summary what each rank has read of the model's files, and the bytes of weights that it holds."""

    stage = Stage.PLACE
    read = 0

    def apply(self, model):
        self.usual = TensorFile.read_into

        def counted(file, offset, buffer):
            self.read += len(buffer)
            self.usual(file, offset, buffer)

        TensorFile.read_into = counted
        return model

    def after_load(self, model):
        TensorFile.read_into = self.usual

    def on_start(self, run):
        parts = [local_part(parameter) for parameter in run.model.parameters()]
        held, packed = sum(part.nbytes for part in parts), sum(own.nbytes for own in parts if own.dtype is torch.uint8)
        for key, nbytes in (("read", self.read), ("held", held), ("packed", packed)):
            run.summary[key] = run.mesh.ranks.gather(nbytes)


class Traffic(Callback):
    """Counts the sums of gradients in each step."""

    def before_step(self, run):
        self.profile = torch.profiler.profile().__enter__()

    def after_step(self, run):
        self.profile.__exit__(None, None, None)
        names = [event.name for event in self.profile.events()]
        sums = sum(name.startswith("c10d::") and "reduce" in name for name in names)
        run.summary.setdefault("sums", []).append(sums)


class Exchanges(Callback):
    """Lists the steps in or after which any process group has been used, by gloo's own count."""

    step = 0

    def before_step(self, run):
        self.on_close(run)
        self.step = run.step

    def on_close(self, run):
        count = sum(group._get_sequence_number_for_group() for group in distributed_c10d._world.pg_map)
        if self.step and count != self.count:
            run.summary.setdefault("exchanges", []).append(self.step)
        self.count = count


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 12), torch.nn.Linear(12, 8)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh())


class Planned(torch.nn.Module):
    """A user's model with a plan of its own, a layer that nothing uses, and two that only some examples do."""

    tp_plan: ClassVar = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}

    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(259, 8), torch.nn.Linear(8, 259)
        self.blocks = torch.nn.Sequential(Block(), Block())
        self.unused = torch.nn.Linear(3, 3)
        self.either = torch.nn.ModuleDict({key: torch.nn.Linear(8, 8) for key in "01"})

    def forward(self, input_ids):
        hidden = self.either[str(input_ids.shape[1] % 2)](self.embedding(input_ids))
        return self.head(self.blocks(hidden))


class BreaksTrials(Transform):
    """Outside training, a backward pass fails halfway."""

    stage = Stage.PLACE

    def apply(self, model):
        def watch(block, args, output):
            if not block.training and output.requires_grad:
                output.register_hook(lambda gradient: 1 / 0)

        model.model.layers[1].register_forward_hook(watch)
        return model


class RealFloat8(FP8):
    """Takes the device for one with float8 kernels."""

    def apply(self, model):
        self.config = replace(self.config, emulate=False)
        return super().apply(model)


class SmallBuckets(Callback):
    """Makes many buckets of a tiny model, and notes how many each rank has sent before a backward pass ends."""

    def on_start(self, run):
        self.usual, self.started, self.early = (gradient_sum._BUCKET_BYTES, Wire.start_sum), 0, []

        def start_sum(wire, tensor):
            self.started += torch._C._current_graph_task_id() != -1
            return self.usual[1](wire, tensor)

        gradient_sum._BUCKET_BYTES, Wire.start_sum = 600, start_sum

    def after_step(self, run):
        run.summary.setdefault("early", []).append(run.mesh.ranks.gather(self.started))
        self.started = 0

    def on_close(self, run):
        gradient_sum._BUCKET_BYTES, Wire.start_sum = self.usual


class SeesOwnGradients(Callback):
    @contextmanager
    def around_microbatch(self, run, is_last):
        yield
        assert all(parameter.grad is not None for parameter in run.model.parameters())


class FailsHalfway(Callback):
    """On the last rank, the second micro-batch of step 1 fails in the middle of its backward pass, once."""

    def __init__(self, how: Literal["memory", "overflow"]):
        self.how, self.passes = how, 0

    def on_start(self, run):
        def watch(block, args, output):
            if block.training and output.requires_grad:
                output.register_hook(self.spoil)

        if run.mesh.ranks.rank == run.mesh.ranks.count - 1:
            run.model.model.layers[1].register_forward_hook(watch)

    def after_step(self, run):
        run.summary.setdefault("passes", run.mesh.ranks.gather(self.passes))

    def spoil(self, gradient):
        self.passes += 1
        if self.passes == 2:
            return gradient * torch.inf if self.how == "overflow" else torch.empty(2**60, dtype=torch.uint8)


class Reentrant(Planned):
    """One block runs twice under reentrant recomputation, so its gradient arrives in two parts."""

    def __init__(self):
        super().__init__()
        del self.unused, self.either
        self.head = self._modules.pop("head")  # Last, so that its bucket and then the block's leave first.

    def forward(self, input_ids):
        hidden = self.blocks[0](self.embedding(input_ids))
        for _ in range(2):
            hidden = torch.utils.checkpoint.checkpoint(self.blocks[1], hidden, use_reentrant=True)
        return self.head(hidden)


class Generates(Callback):
    """Writes the replies to two lists of prompts. If `apart`, each rank then takes only one of the lists."""

    def __init__(self, apart: bool = False):
        self.apart = apart

    def after_step(self, run):
        lists = [[[*range(20, 40), *range(start, start + count)] for count in (1, 7, 3)] for start in (50, 90)]
        settings, ranks = GenerationSettings(4, 0.5, stop_tokens=range(60), batch_size=2, seed=1), run.mesh.ranks
        together = [generate(run.model, run.mesh, prompts, settings) for prompts in lists]
        apart = ranks.gather(generate(run.model, run.mesh, lists[ranks.rank], settings)) if self.apart else together
        if ranks.is_first:
            (run.output_dir / "replies.json").write_text(json.dumps([together, apart]))
