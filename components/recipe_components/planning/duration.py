"""A run's time, from the work that a dry run counts and the rates that `recipe-run doctor` has measured."""

import textwrap
from collections.abc import Iterator
from typing import Any

import psutil

from recipe_components.building import BuiltModel
from recipe_components.diagnostics.flops import FlopCounter
from recipe_components.planning.dry_run import DryRun
from recipe_components.planning.further_models import FrozenWork, flops_per_token, held_bytes, stored_bytes
from recipe_components.planning.needs import Needs
from recipe_components.planning.rates import Rates, device_name, device_option
from recipe_components.swap.layer_swap import LayerSwap
from recipe_components.swap.offloading import choose_weights
from recipe_components.traits import ROLLOUTS
from recipe_engine import Mesh, OptionError, Recipe, TrainingError
from recipe_engine.declarations import LoaderInfo
from recipe_engine.mesh import DATA

# What a model's matmuls reach of the rate of large square ones.
_MATMUL_SHARE = 0.85
# How often each byte that a block keeps for the backward pass is read or written, with what is made of it on the way.
_ACTIVATION_TRIPS = 4
# Of a swapped weight on a CPU: out of the page cache, into its slot, and through a cast.
_SWAP_TRIPS = 4
_SAMPLES = 3


class _Unknown(Exception):
    """Says why there is no estimate."""


def estimate_time(recipe: Recipe, mesh: Mesh, rank_count: int, needs: Needs) -> dict[str, Any]:
    """Return the seconds of all training steps, and in `basis` what they rest on, or why they are None."""
    try:
        rates = Rates.kept_for(mesh.device)
        if rates is None or mesh.precision not in rates.matmul_flops:
            raise _Unknown(
                f"Run `recipe-run doctor --device {device_option(mesh.device)}` once, to measure this device."
            )
        if not needs.tokens:
            raise _Unknown("It takes a data set whose lengths in tokens are known.")
        return _Estimate(DryRun(recipe, mesh), rank_count, needs, rates).as_data()
    except _Unknown as reason:
        return {"seconds": None, "basis": str(reason)}
    except (OptionError, TrainingError):  # The rest of the plan holds all the same.
        return {"seconds": None, "basis": "The operations of this model's blocks cannot be counted."}


def time_lines(time: dict[str, Any]) -> Iterator[str]:
    if time["seconds"] is None:
        yield f"time     not known. {time['basis']}"
        return
    yield f"time     about {time_text(time['seconds'])} for the steps, at {time['tokens_per_second']:,.0f} tokens/s"
    yield from (f"{time_text(seconds):>20}  {name}" for name, seconds in time["parts"].items())
    yield from (f"{time_text(seconds):>20}  more for each {name}" for name, seconds in time["further"].items())
    yield from textwrap.wrap(time["basis"], 110, initial_indent=" " * 9, subsequent_indent=" " * 9)


def time_text(seconds: float) -> str:
    unit, size = next(own for own in (("days", 86_400), ("h", 3600), ("min", 60), ("s", 0)) if seconds >= 2 * own[1])
    amount = seconds / (size or 1)
    return f"{amount:,.{0 if amount >= 10 else 1}f} {unit}"


class _Estimate:
    """All times are those of the whole run, on one of its ranks."""

    def __init__(self, dry_run: DryRun, rank_count: int, needs: Needs, rates: Rates) -> None:
        if "" in dry_run.blocks:
            raise _Unknown("It takes a model of repeated blocks.")
        self.dry_run, self.mesh, self.needs, self.rates = dry_run, dry_run.mesh, needs, rates
        self.is_on_cpu = self.mesh.device.type == "cpu"
        # Ranks on a CPU share the cores whose rates were measured.
        self.devices, self.replicas = (1, 1) if self.is_on_cpu else (rank_count, self.mesh.size(*DATA))
        self.tokens, self.footprint = needs.tokens or 0, dry_run.footprint(in_full=True)
        self.flops_rate = _MATMUL_SHARE * rates.matmul_flops[self.mesh.precision] * self.devices

        spans, counter = dry_run.spans, FlopCounter(dry_run.run.model)
        samples = [spans[len(spans) * (2 * number + 1) // (2 * _SAMPLES)] for number in range(_SAMPLES)]
        frozen = FrozenWork([dry_run.model, *dry_run.frozen_models])
        labels = sum(dry_run.pass_forward(span, frozen.counting(), counter.counting()) for span in samples)
        sampled = self._tokens_in(dry_run.run.dataloader, samples)
        self.frozen_flops = frozen.flops(labels / _SAMPLES) / sampled
        self.frozen_passes = {model: count / _SAMPLES for model, count in frozen.passes.items()}
        self.recomputed = self._recomputed_share()
        self.flops_per_token = (counter.total + self.recomputed * counter.forward + counter.of_head(labels)) / sampled
        self.forward_share = (counter.forward + 2 * labels * counter.head[0]) / sampled / self.flops_per_token
        self.micro_batches = self.tokens * len(spans) / self._tokens_in(dry_run.run.dataloader, spans) / self.replicas

        parameters = list(dry_run.run.model.parameters())
        self.weights = sum(dry_run.packed.get(item, item.nbytes) for item in parameters)
        self.trained = sum(item.nbytes for item in parameters if item.requires_grad)
        self.state = self.trained * dry_run.state_per_weight()

    def as_data(self) -> dict[str, Any]:
        passes, frozen = self._passes(), self._without_gradients()
        parts = passes | {"passes without gradients": frozen, "updating the weights": self.needs.steps * self._update()}
        validated = self._validated_tokens()
        further = {
            "validation": validated / self.tokens * (self.forward_share * sum(passes.values()) + frozen),
            **{
                f"run that has to cache what models.{name} predicts": self._one_pass(model, validated)
                for name, model in self.dry_run.passing_models.items()
            },
            "checkpoint": (self.trained + self.state) / (self.rates.disk_write_bytes or float("inf"))
            if "checkpoint" in self.dry_run.recipe.specs
            else 0,
        }
        return {
            "seconds": sum(parts.values()),
            "tokens_per_second": self.tokens / sum(parts.values()),
            "parts": {name: seconds for name, seconds in parts.items() if seconds},
            "further": {name: seconds for name, seconds in further.items() if seconds},
            "flops": round((self.flops_per_token + self.frozen_flops) * self.tokens),
            "basis": " ".join(self._basis()),
        }

    def _passes(self) -> dict[str, float]:
        """A GPU computes while the host queues its work and the bus copies, so only the slowest of the three counts."""
        per_token = sum(self.footprint.saved) / (self.footprint.tokens or 1) * (1 + self.recomputed / 2)
        activations = _ACTIVATION_TRIPS * per_token * self.tokens / self.devices
        # Each pass reads the weights. A gradient is written, and then added to the step's.
        weights = self.micro_batches * ((2 + self.recomputed) * self.weights + 4 * self.trained)
        parts = {
            "matmuls": self.flops_per_token * self.tokens / self.flops_rate,
            "reading and writing memory": (activations + weights) / self.rates.memory_bytes,
        }
        if self.dry_run.heap_policy == "return" and self.rates.new_memory_bytes:  # All is then written to new pages.
            parts["page faults"] = activations / 2 / self.rates.new_memory_bytes
        blocks = self.micro_batches * len(self.dry_run.blocks) * (1 + self.recomputed / 2)
        others = {"the host's overhead": blocks * self.rates.seconds_per_block, "waiting for swap": self._swapping()}
        for name, seconds in others.items():
            parts[name] = seconds if self.is_on_cpu else max(seconds - sum(parts.values()), 0)
        return parts

    def _without_gradients(self) -> float:
        """Those that come before training's, of a further model or of the model itself. Each reads its weights."""
        computing, swapping = self.frozen_flops * self.tokens / self.flops_rate, 0.0
        for model, count in self.frozen_passes.items():
            computing += count * self.micro_batches * stored_bytes(model) / self.rates.memory_bytes
            if model is self.dry_run.model:  # Training reads it twice.
                swapping += count * self._swapping() / 2
            elif swap := model.transform(LayerSwap):
                moved = max((whole := stored_bytes(model)) - held_bytes(model, 0), 0)
                swapping += count * self.micro_batches * moved / self._swap_rate(swap, whole)
        return computing + swapping if self.is_on_cpu else max(computing, swapping)

    def _one_pass(self, model: BuiltModel, validated: int) -> float:
        """Over the examples of the first epoch, and of validation."""
        scheduler = self.dry_run.scheduler
        assert scheduler, "or the run's tokens would not be known"
        share = min(scheduler.num_examples / scheduler.sizes.trained_by(scheduler.total_steps), 1)
        return flops_per_token(model) * (share * self.tokens + validated) / self.flops_rate

    def _update(self) -> float:
        """The weights and the state are read and written. The gradients are read for their norm, and again."""
        shards = 1 if self.is_on_cpu else self.mesh.size("dp_shard")
        return (4 * self.trained + 2 * self.state) / shards / self.rates.memory_bytes

    def _swapping(self) -> float:
        if not (swap := self.dry_run.swap) or not (plan := self.needs.memory.plan):
            return 0.0
        by_block, tables = choose_weights(self.dry_run.run.model, self.dry_run.blocks)
        swapped = [item for own in (*by_block, tables) for item in own.values()]
        swap.choose_store(swapped, self.mesh.device)
        whole = sum(self.dry_run.packed.get(item, item.nbytes) for item in swapped)
        moved = max(whole - self.needs.memory.parts.get("swapped weights", 0), 0)
        trained = sum(item.nbytes for item in swapped if item.requires_grad)
        # For both passes. A gradient leaves and comes back, as do the weight and its state for the update.
        groups = max(self.micro_batches / plan.together, self.needs.steps)
        # By parts, each micro-batch reads a matrix for each use, and recomputation is one more.
        nbytes = (self.micro_batches * (2 + self.recomputed) if plan.by_parts else groups * 2) * moved
        nbytes += groups * 2 * trained
        nbytes += self.needs.steps * 2 * trained * (1 + self.state / max(self.trained, 1))
        return nbytes / self._swap_rate(swap, max(whole, self.needs.memory.in_store))

    def _swap_rate(self, swap: LayerSwap, stored: int) -> float:
        is_cached = stored < psutil.virtual_memory().available / 2
        from_disk = None if swap.store.kind == "host" or is_cached else self.rates.disk_read_bytes
        return min(filter(None, (self.rates.memory_bytes / _SWAP_TRIPS, self.rates.to_device_bytes, from_disk)))

    def _recomputed_share(self) -> float:
        """Under a budget, swap recomputes the blocks whose activations it has no room for."""
        return (self.needs.memory.plan or self.dry_run).recomputed / len(self.dry_run.blocks)

    def _validated_tokens(self) -> int:
        scheduler, loaders = self.dry_run.scheduler, self.dry_run.run.validation_dataloaders
        assert scheduler, "or the run's tokens would not be known"
        return sum(self._tokens_in(own, scheduler.validation_spans(slot, own)) for slot, own in loaders.items())

    def _tokens_in(self, loader: Any, spans: Any) -> int:
        lengths_in = LoaderInfo(loader).lengths_in
        return sum(sum(lengths_in(span) or ()) for span in spans) if lengths_in else 0

    def _basis(self) -> Iterator[str]:
        rates, precision = self.rates, self.mesh.precision
        gigaflops = (self.flops_per_token + self.frozen_flops) / 1e9
        yield f"It rests on {gigaflops:,.3g} GFLOP a token, and on what `recipe-run doctor` measured"
        yield f"of {device_name(self.mesh.device)} on {rates.measured_on}:"
        yield f"{rates.matmul_flops[precision] / 1e9:,.0f} GFLOP/s in {precision}, of which {_MATMUL_SHARE:.0%} is"
        yield f"taken, and {rates.memory_bytes / 1e9:,.1f} GB/s of memory."
        if is_sampled := self.dry_run.recipe.provides(ROLLOUTS):
            yield "Every reply is taken to be as long as it may be, and no group to tie."
        uncounted = {
            "loading": True,
            "sampling and scoring the replies": is_sampled,
            "the traffic between ranks": self.mesh.size(*DATA, "tp", "pp", "cp") > 1,
            "unpacking quantized weights": any(own.packed_bytes for own in (self.dry_run.model, *self.frozen_passes)),
            "callbacks": True,
        }
        yield f"Not counted: {', '.join(name for name, applies in uncounted.items() if applies)}."
