"""Checks that train or prompt a tiny Llama on the device, through the same code as a user's run."""

import json
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import load_file, save_file
from torch import Tensor

import recipe_engine
from recipe_components.data.examples import IGNORE_INDEX
from recipe_components.doctor.checks import Failed, NotAvailable, require_close
from recipe_components.lm.decoding.calling import CachedModel
from recipe_components.lm.generation import GenerationSettings, generate
from recipe_components.models.placement import value_of
from recipe_components.planning.rates import device_option
from recipe_engine import BaseRecipe, Callback, Mesh

_BLOCKS = 4
_SHAPE = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": _BLOCKS}
_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
# Of each tensor's difference, as a share of its norm. Rounding alone stays below a third of these.
_TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}
_LORA = {"peft": {"rank": 4, "dropout": 0.2}, "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9}}
_FIRST_WEIGHTS, _LAST_WEIGHTS = "first.safetensors", "last.safetensors"


def require_precision(device: torch.device, precision: str) -> None:
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise NotAvailable("this card has no bf16")


class WeightRecorder(Callback):
    """Writes the trained weights into the run's folder, as they were before step 1 and as they are at the end."""

    def on_start(self, run: BaseRecipe) -> None:
        if not run.step:
            self._write(run, _FIRST_WEIGHTS)

    def after_step(self, run: BaseRecipe) -> None:
        if run.step == run.step_scheduler.total_steps:
            self._write(run, _LAST_WEIGHTS)

    def _write(self, run: BaseRecipe, filename: str) -> None:
        trained = {name: item for name, item in run.model.named_parameters() if item.requires_grad}
        save_file({name: value_of(item).cpu().float() for name, item in trained.items()}, run.output_dir / filename)


class _Trained(NamedTuple):
    folder: Path

    @property
    def weights(self) -> dict[str, Tensor]:
        return load_file(self.folder / _LAST_WEIGHTS)

    @property
    def updates(self) -> dict[str, Tensor]:
        first = load_file(self.folder / _FIRST_WEIGHTS)
        return {name: last - first[name] for name, last in self.weights.items()}


class TinyRuns:
    """What several checks need is made when the first asks for it. `mesh` has the device's usual precision."""

    def __init__(self, mesh: Mesh, folder: Path) -> None:
        self.mesh, self.folder, self.numbers = mesh, folder, count()
        generator = torch.Generator().manual_seed(0)
        shared, *own = (torch.randint(3, 259, (length,), generator=generator) for length in (12, 9, 40, 25, 25))
        # Of unlike lengths and with one beginning, so that packing and shared prefixes have their part.
        self.examples = [torch.cat([shared, tokens]) for tokens in own]
        self.labels = [F.pad(tokens[16:], (16, 0), value=IGNORE_INDEX) for tokens in self.examples]

    def check_step(self, precision: str) -> str:
        """Compare one step of plain gradient descent with the stock model's gradient, in fp32 on the CPU."""
        require_precision(self.mesh.device, precision)
        settings = {"optimizer": {"_target_": "torch.optim.SGD", "lr": 1.0}, "step_scheduler.max_steps": 1}
        gradients = {name: -update for name, update in self._train(precision, settings).updates.items()}
        return require_close("gradient", gradients, self._stock_gradients, _TOLERANCES[precision])

    def check_swap_of_trained_weights(self) -> str:
        swapped = self._train("fp32", {"swap": {"prefetch": 1, "offload_activations": True}})
        return require_close("update", swapped.updates, self._full_run.updates, _TOLERANCES["fp32"])

    def check_swap_under_lora(self) -> str:
        return self._like_the_lora_run(self._train(self.mesh.precision, _LORA | {"swap": {"store": "disk"}}))

    def check_checkpoint(self) -> str:
        """Dropout and momentum make the result depend on the generators' and the optimizer's state too."""
        stopped = self._train(self.mesh.precision, _LORA | {"step_scheduler.max_steps_this_run": 1})
        return self._like_the_lora_run(self._train(self.mesh.precision, _LORA | {"output_dir": stopped.folder}))

    def check_export(self) -> str:
        exported = load_file(self._full_run.folder / "model" / "model.safetensors")
        expected = {name: weight.bfloat16().float() for name, weight in self._full_run.weights.items()}
        return require_close("weight", {name: weight.float() for name, weight in exported.items()}, expected, 0)

    def check_generation(self) -> str:
        """Each token of a batch's greedy replies must be the CPU's choice, or all but tie with it."""
        model = self._stock_model().to(self.mesh.device, self.mesh.dtype)
        prompts = [tokens.tolist() for tokens in self.examples]
        replies = generate(model, self.mesh, prompts, GenerationSettings(max_new_tokens=8))
        on_cpu = self._stock_model().requires_grad_(False)
        for prompt, (reply, *_) in zip(prompts, replies, strict=True):
            logits = on_cpu(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            shortfall = logits.amax(1) - logits[range(len(reply)), reply]
            if not (shortfall <= 2 * _TOLERANCES[self.mesh.precision] * logits.std(1)).all():
                raise Failed(f"greedy decoding gives {reply}, where the CPU would choose {logits.argmax(1).tolist()}")
        from recipe_components.lm.decoding.suitability import examine

        if objection := examine(CachedModel(model, self.mesh)).objection:
            raise Failed(f"continuous batching is left out, because {objection}")
        return f"{sum(len(reply.tokens) for reply in replies)} tokens agree"

    def seconds_per_block(self) -> float:
        """Time passes that are too small to keep a device busy, which leaves what the host spends on each block."""
        dataset = {"_target_": "recipe_components.data.RandomTokens", "vocab_size": 259, "sequence_length": 4}
        sizes = {"global_batch_size": 8, "local_batch_size": 1, "max_steps": 3}
        run = self._train(self.mesh.precision, {"peft": {"rank": 4}, "dataset": dataset, "step_scheduler": sizes})
        steps = map(json.loads, (run.folder / "training.jsonl").read_text(encoding="utf-8").splitlines())
        return min(step["num_tokens_per_step"] / step["tps"] for step in steps) / sizes["global_batch_size"] / _BLOCKS

    def _like_the_lora_run(self, other: _Trained) -> str:
        """A GPU's sums vary in order from run to run, so not every bit need be the same."""
        return require_close("update", other.updates, self._lora_run.updates, _TOLERANCES[self.mesh.precision] / 2)

    @cached_property
    def _full_run(self) -> _Trained:
        return self._train("fp32", {"callbacks.export": {"dtype": "bf16"}})

    @cached_property
    def _lora_run(self) -> _Trained:
        return self._train(self.mesh.precision, _LORA)

    def _train(self, precision: str, overrides: dict[str, Any]) -> _Trained:
        settings = {"output_dir": self.folder / f"run{next(self.numbers)}", "precision": precision}
        return _Trained(recipe_engine.run(self._recipe, settings | overrides).output_dir)

    @cached_property
    def _recipe(self) -> Path:
        rows = zip(self.examples, self.labels, strict=True)
        lines = (json.dumps({"input_ids": tokens.tolist(), "labels": labels.tolist()}) for tokens, labels in rows)
        (self.folder / "rows.jsonl").write_text("\n".join(lines), encoding="utf-8")
        recipe = {
            "device": device_option(self.mesh.device),
            "model": {"pretrained_model_name_or_path": str(self._model_folder)},
            "tokenizer": {"_target_": "recipe_components.models.ByteTokenizer"},
            "dataset": {"path": "rows.jsonl", "cache_dir": str(self.folder / "cache"), "num_workers": 1},
            # With the usual epsilon, the sign of a gradient that is all rounding would decide a weight's step.
            "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-2, "eps": 1e-4},
            "step_scheduler": {"global_batch_size": 4, "local_batch_size": 2, "max_steps": 3},
            "callbacks": {"weights": {"_target_": f"{__name__}.{WeightRecorder.__name__}"}, "export": None},
            "loggers": {"console": None},
        }
        (path := self.folder / "recipe.yaml").write_text(yaml.safe_dump(recipe), encoding="utf-8")
        return path

    @cached_property
    def _model_folder(self) -> Path:
        model, folder = self._stock_model(), self.folder / "model"
        model.config.save_pretrained(folder)
        save_file(model.state_dict(), folder / "model.safetensors")
        return folder

    def _stock_model(self) -> Any:
        from transformers import LlamaConfig, LlamaForCausalLM

        model = LlamaForCausalLM(LlamaConfig(**_SHAPE, attn_implementation="eager"))
        generator = torch.Generator().manual_seed(0)
        for weight in model.parameters():  # Larger than usual, so that attention matters, and no two norms are alike.
            weight.data = 0.1 * torch.randn(weight.shape, generator=generator) + (1 if weight.ndim == 1 else 0)
        return model

    @cached_property
    def _stock_gradients(self) -> dict[str, Tensor]:
        model, labelled = self._stock_model(), sum(int((labels != IGNORE_INDEX).sum()) for labels in self.labels)
        for tokens, labels in zip(self.examples, self.labels, strict=True):
            logits = model(tokens[None]).logits[0, :-1]
            (F.cross_entropy(logits, labels[1:], reduction="sum") / labelled).backward()
        return {name: weight.grad for name, weight in model.named_parameters()}
