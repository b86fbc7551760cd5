"""Components as the manual of release 0.1.0 told users to write them, with every attribute and hook that it names."""

import contextlib
import json
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import recipe_engine
from recipe_components.execution import SequentialExecutor
from recipe_components.models import GPTModule
from recipe_components.models.placement import value_of
from recipe_components.objectives import NextToken
from recipe_engine import BaseRecipe, Callback, OptionError, RecipeError, Stage, Transform
from tests.helpers import assert_identical, read_jsonl

SEEN = {}


@pytest.fixture(autouse=True)
def nothing_seen():
    SEEN.clear()


def node(target, **options):
    return {"_target_": target, **options}


class Numbers:
    summary = "four runs of numbers."
    warnings: ClassVar = ["they are made up."]
    sequence_length = 5

    def __init__(self, tokenizer, processor, seed, start: int = 3, holds_out: bool = True):
        self.rows = [list(range(start + shift, start + shift + 6)) for shift in range(4)]
        self.fingerprint, self.lengths = f"from {start}", [6] * 4
        self.held_out = Numbers(tokenizer, processor, seed, 50, holds_out=False) if holds_out else None

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index]}

    def collate(self, examples):
        SEEN["collated"] = True
        rows = torch.tensor([example["input_ids"] for example in examples])
        return {"input_ids": rows, "labels": rows}


def test_a_data_set_is_asked_for_all_that_it_may_have(train, caplog):
    caplog.set_level("INFO")
    settings = {"output_dir": "run", "step_scheduler": {"max_steps": None, "max_tokens": 40}}
    ours = train(dataset=node(Numbers), **settings)
    assert {"dataset: four runs of numbers.", "dataset: they are made up."} <= set(caplog.messages)
    assert SEEN["collated"] and len(ours.training) == 2 and ours.validation[-1]["num_label_tokens"] == 20
    assert ours.summary["data_hashes"] == {"dataset": "from 3", "validation_dataset": "from 50"}


class Deferred:
    """It is built on meta, and has each optional attribute of a model."""

    def __init__(self, tokenizer, processor, training_data, reads_weights, mesh):
        SEEN.setdefault("built", []).append((training_data is not None, reads_weights))
        torch.manual_seed(0)
        self.weights = Table(GPTModule(len(tokenizer), 16, 2, 2).state_dict())
        with torch.device("meta"):
            self.module = GPTModule(len(tokenizer), 16, 2, 2)
        self.module.new_modules = ["head"]
        self.module.export_steps = [lambda folder: (folder / "mine.txt").write_text("written")]
        self.module.unrounded = lambda: contextlib.nullcontext(SEEN.update(unrounded=True))

    def load(self, model):
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                for wrapper in (".base_layer", ".original_module", ".modules_to_save.default"):
                    name = name.replace(wrapper, "")
                value = self.weights.get(name, torch.zeros(parameter.shape)).clone()
                torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))


class Table(dict):
    def read(self, name):
        return self[name].clone()

    def locate(self, name):
        return None


def test_a_model_on_meta_is_swapped_adapted_exported_and_planned(train, cli):
    settings = {"model": node(Deferred), "peft": {"rank": 2, "target_modules": ["query"]}}
    ours = train(**settings, swap=True, output_dir="run")
    assert_identical(ours.weights, train(**settings).weights)
    assert SEEN["unrounded"] and "head.modules_to_save.default.weight" in ours.weights
    assert value_of(ours.run.model.embedding.weight).isfinite().all()
    assert cli("export", "run", "--to", "exported").status == cli("plan", "run/recipe.yaml").status == 0
    assert Path("run/model/mine.txt").read_text() == Path("exported/mine.txt").read_text() == "written"
    assert SEEN["built"] == [(True, True), (True, True), (False, True), (True, False)]


class Halves(Transform):
    """It changes the structure, and sets a frozen value once the weights are there."""

    stage = Stage.ADAPT

    def __init__(self, weights, tokenizer):
        assert "model.norm.weight" in weights and len(tokenizer) == 259

    def apply(self, model):
        model.model.norm.weight.requires_grad_(False)
        return model

    def after_load(self, model):
        with torch.no_grad():
            model.model.layers[0].mlp.up_proj.weight.requires_grad_(False).mul_(0.5)


def test_a_transform_acts_in_training_and_again_in_an_export(train, cli, saved_model):
    ours = train(transforms__halves=node(Halves), output_dir="run")
    assert "model.norm.weight" not in ours.weights and cli("export", "run", "--to", "exported").status == 0
    result, name = load_file("run/model/model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(result[name], load_file(saved_model() / "model.safetensors")[name] / 2)
    assert_identical(load_file("exported/model.safetensors"), result)


class OwnLoss:
    """It pads the examples itself, and has the optional methods of an objective."""

    def __init__(self, model, tokenizer, processor):
        assert isinstance(model, nn.Module)

    def count(self, batch):
        return int((batch["labels"][:, 1:] != -100).sum())

    def prepare(self, batch):
        if len(batch["labels"]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return {"input_ids": batch["input_ids"]}, batch["labels"][:, 1:]

    def loss(self, output, target):
        loss = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), target.flatten(), reduction="sum")
        return loss, {"num_rows": len(target), "doubled": 2 * loss}

    def split(self, batch):
        return [{key: rows[row : row + 1] for key, rows in batch.items()} for row in range(len(batch["labels"]))]

    def from_means(self, figures):
        return {"val_tripled": 3 * figures["loss"]}


class Subclassed(NextToken):
    def __init__(self, model, mesh, recipe, weight: float = 1.0):
        super().__init__(model, mesh, recipe, chunked_logits=False)
        self.weight = weight

    def loss(self, output, target):
        loss, sums = super().loss(output, target)
        return self.weight * loss, sums | {"width": output.logits.shape[-1] * len(output.logits.flatten(0, 1))}


def test_an_objective_is_split_and_adds_metrics(train, recipe):
    usual, data = train(), {"validation_dataset__path": recipe.with_name("rows.jsonl")}
    ours = train(objective=node(OwnLoss), dataloader__collate_fn="tests.parts.pad_batch", **data)
    torch.testing.assert_close(ours.gradients[0], usual.gradients[0])
    assert ours.training[0]["num_rows"] == 4 and ours.training[0]["doubled"] == 2 * ours.training[0]["loss"]
    assert ours.validation[0]["val_tripled"] == 3 * ours.validation[0]["val_loss"]


def test_a_subclass_of_the_default_objective_gets_the_models_output(train):
    ours, usual = train(objective=node(Subclassed, weight=2)), train()
    torch.testing.assert_close(ours.gradients[0], {name: 2 * item for name, item in usual.gradients[0].items()})
    assert ours.training[0]["width"] == 259


class Listener(Callback):
    def __init__(self, model, tokenizer, processor, optimizer, total_steps, recipe, seed, mesh, output_dir):
        assert (mesh.ranks.rank, mesh.index("tp"), mesh.size("dp_replicate", "dp_shard")) == (0, 0, 1)
        assert mesh.step_ranks.gather(5) == mesh.ranks.gather(mesh.ranks.from_first(lambda: 5)) == [5]
        assert mesh.dtype is torch.float32 and next(model.parameters()).device == mesh.device
        self.calls = SEEN["calls"] = []

    def on_start(self, run):
        self.calls.append("on_start")

    def before_step(self, run):
        self.calls.append(f"before_step {run.step} of {len(run.batches)} micro-batches")

    def around_microbatch(self, run, is_last):
        self.calls.append(f"around_microbatch {is_last}")
        return contextlib.nullcontext()

    def after_backward(self, run):
        self.calls.append(f"after_backward {'grad_norm' in run.metrics.read()}")

    def after_step(self, run):
        self.calls.append("after_step")
        run.metrics.record({"own/loss": run.metrics.read()["loss"]})
        run.step_scheduler.request("validate")
        run.step_scheduler.request("save")
        run.step_scheduler.stop("it is enough")

    def after_validation(self, run):
        self.calls.append(f"after_validation {'val_loss' in run.validation['validation']}")

    def before_save(self, run):
        self.calls.append("before_save")

    def on_close(self, run):
        self.calls.append(f"on_close {run.error}")


def test_a_callback_gets_every_hook_in_order(train, recipe):
    ours = train(callbacks__own=node(Listener), validation_dataset__path=recipe.with_name("rows.jsonl"))
    assert SEEN["calls"] == [
        *("on_start", "after_validation True", "before_step 1 of 2 micro-batches"),
        *("around_microbatch False", "around_microbatch True", "after_backward True", "after_step"),
        *("after_validation True", "before_save", "on_close None"),
    ]
    assert ours.summary["reason"] == "it is enough" and ours.training[0]["own/loss"] == ours.training[0]["loss"]


class Reporting(torch.optim.SGD):
    updates_each_parameter_alone = True

    def __init__(self, params, model, total_steps, lr: float = 0.1):
        super().__init__(params, lr=lr)

    def take_figures(self):
        return {"own/rate": 7}


class Notebook:
    def __init__(self, total_steps):
        SEEN["logged"] = []

    def log(self, split, step, values):
        SEEN["logged"].append((split, step, values["own/rate"]))

    def log_samples(self, step, samples):
        SEEN["prompts"] = [sample.prompt for sample in samples]


class Loop(BaseRecipe):
    def setup(self, parts, folder):
        super().setup(parts, folder)
        self.summary["own"] = type(self.model).__name__

    def train_step(self, batches):
        super().train_step(batches)
        self.metrics.record({"own/batches": len(batches)})


class Executor:
    def __init__(self, model, objective, around_microbatch, mesh):
        self.inner = SequentialExecutor(model, objective, mesh, around_microbatch)

    def forward_backward(self, batches):
        return self.inner.forward_backward(batches)

    def evaluate(self, batches):
        return self.inner.evaluate(batches)


class Checkpointer:
    def save(self, run):
        SEEN["saved"] = set(run.stateful)

    def restore(self, run):
        SEEN["restored"] = run.step


def test_an_optimizer_a_logger_a_loop_an_executor_and_a_checkpointer_of_ones_own(train):
    parts = {"optimizer": Reporting, "loggers.own": Notebook, "recipe": Loop, "executor": Executor}
    samples = {"prompts": ["Hello"], "max_new_tokens": 2}
    settings = {slot: node(target) for slot, target in (parts | {"checkpoint": Checkpointer}).items()}
    ours = train(**settings, callbacks__sample_text=samples, swap=True)
    assert SEEN["logged"] == [("training", step, 7) for step in (1, 2, 3)] and SEEN["prompts"] == ["Hello"]
    assert ours.summary["own"] == "LlamaForCausalLM" and ours.training[0]["own/batches"] == 2
    assert SEEN["restored"] == 0 and {"model", "optimizer", "step_scheduler", "rng"} <= SEEN["saved"]


class Fussy(Callback):
    needs: ClassVar = {"frozen weights": "it looks at those."}
    conflicts: ClassVar = {"a mood": "it is easily upset."}

    def __init__(self, size: int = 2):
        if size > 10:
            raise OptionError("size", "is too large.")

    @staticmethod
    def check_options(options, recipe):
        if options["size"] % 2:
            yield OptionError("size", f"must be even under the seed {recipe.seed}.")


class Moody(Transform):
    stage = Stage.ADAPT
    free_on_resume = ("level",)

    def __init__(self, is_upset: bool = False, level: int = 0):
        pass

    def apply(self, model):
        return model

    @staticmethod
    def provides(options):
        return ("a mood",) if options["is_upset"] else ()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft": None}, "callbacks.own needs frozen weights: it looks at those."),
        ({"transforms.own.is_upset": True}, "callbacks.own cannot be used with transforms.own: it is easily upset."),
        ({"callbacks.own.size": 3}, "callbacks.own.size must be even under the seed 42."),
        ({"callbacks.own.size": 12}, "callbacks.own.size is too large."),
    ],
)
def test_what_a_class_declares_is_checked(train, settings, message):
    with pytest.raises(RecipeError, match=message):
        train(**{"peft": True, "callbacks.own": node(Fussy), "transforms.own": node(Moody)} | settings)


def test_only_the_options_that_a_class_frees_may_change_on_resume(train):
    train(output_dir="run", transforms__own=node(Moody), step_scheduler__max_steps_this_run=1)
    with pytest.raises(RecipeError, match="is_upset was False"):
        train(output_dir="run", transforms__own=node(Moody, is_upset=True))
    recipe_engine.run("run/recipe.yaml", {"transforms.own.level": 1, "step_scheduler.max_steps_this_run": None})
    assert json.loads(Path("run/summary.json").read_bytes())["step"] == len(read_jsonl("run/training.jsonl")) == 3
