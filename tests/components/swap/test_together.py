"""A step's micro-batches go through each block together, with the bits that they give one at a time."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recipe_components.lm import LanguageModel, chunked_loss
from recipe_components.objectives import NextToken
from recipe_components.swap import together
from recipe_components.swap.footprint import Footprint
from recipe_components.swap.plan import Costs, Plan, best_within
from recipe_engine import Callback
from tests.helpers import about_the_cpu, assert_identical, swap_of
from tests.parts import HandsThrough

SEVEN = {"step_scheduler": {"global_batch_size": 7, "local_batch_size": 1, "max_steps": 2}}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch, caplog):
    monkeypatch.setattr(chunked_loss, "tiling_on", lambda device: chunked_loss.Tiling(rows=100, logits=259 * 10))
    caplog.set_level("INFO")


@pytest.fixture
def seven(recipe):
    return SEVEN | {"validation_dataset__path": recipe.with_name("rows.jsonl")}


def assert_same_result(ours, resident):
    assert_identical(ours.gradients, resident.gradients)
    for split, key in (("training", "loss"), ("validation", "val_loss")):
        assert [line[key] for line in vars(ours)[split]] == [line[key] for line in vars(resident)[split]]


@about_the_cpu
@pytest.mark.parametrize("peft", [True, None], ids=["lora", "full"])
def test_a_step_of_seven_micro_batches_reads_and_writes_as_much_as_a_step_of_one(train, peft):
    def traffic(**settings):
        steps = train(**SEVEN, peft=peft, swap__prefetch=0, **settings).training
        return [(step["swap/read_bytes"], step["swap/written_bytes"]) for step in steps]

    one, seven = traffic(step_scheduler__local_batch_size=7), traffic()
    assert seven[1] == one[1] and seven[0][0] == pytest.approx(one[0][0], rel=0.2)
    assert traffic(swap__microbatches=3)[1][0] > 2.5 * one[1][0]


class CountsLoads(Callback):
    def on_start(self, run):
        window = next(own for own in run.callbacks.members if type(own).__name__ == "LayerSwap").window
        run.loads, usual = [], window.transfer.run
        window.transfer.run = lambda *job: run.loads.append(run.model.training) or usual(*job)

    def before_step(self, run):
        run.loads.clear()


def test_validation_reads_each_block_once(train, seven):
    ours = train(**seven, peft=True, swap__prefetch=0, callbacks__count={"_target_": CountsLoads})
    assert ours.run.loads.count(False) == 3  # The first of the four is still there from the backward pass.


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"model__config__attention_dropout": 0.1}),
        ("llama", {"precision": "bf16", "objective__z_loss_coef": 0.1}),
        ("llama", {"objective__chunked_logits": False, "activation_checkpointing": True}),
        ("llama", {"peft": {"dropout": 0.2, "use_dora": True, "modules_to_save": ["lm_head"]}}),
        ("gemma2", {"model__config__pad_token_id": ord("t") + 3}),
        ("gpt2", {"model__config": {"resid_pdrop": 0.1, "embd_pdrop": 0.1}, "activation_checkpointing": True}),
        ("mixtral", {"objective__aux_loss_coef": 0.1}),
    ],
    ids=str,
)
def test_groups_of_any_size_give_the_resident_result(train, seven, caplog, architecture, settings):
    resident = train(architecture, **seven, **settings)
    for swap in ({"prefetch": 0}, {"microbatches": 3, "offload_activations": True}):
        ours = train(architecture, **seven, **settings, swap=swap)
        assert_same_result(ours, resident)
        assert set(ours.run.executor.grouping.most.values()) == {swap.get("microbatches", 7)}, caplog.text


def test_micro_batches_with_and_without_images_go_together(train, seeing):
    settings = seeing() | SEVEN
    ours = train(**settings, swap__prefetch=0)
    assert_identical(ours.gradients, train(**settings).gradients)
    one = train(**settings | {"step_scheduler__local_batch_size": 7}, swap__prefetch=0)
    assert ours.training[1]["swap/read_bytes"] == one.training[1]["swap/read_bytes"]


class Margins:
    """Like a preference loss, it gets each token's weight only in the backward pass."""

    def __init__(self, model):
        self.lm = LanguageModel(model)

    def count(self, batch):
        return 1

    def prepare(self, batch):
        return self.lm.request_logprobs(batch)

    def loss(self, output, reading):
        return sum(own.mean().square() for own in self.lm.by_example(output, reading)), {}


def test_an_objective_of_ones_own_goes_together_too(train, seven):
    ours = train(**seven, objective={"_target_": Margins}, swap__microbatches=4)
    assert_same_result(ours, train(**seven, objective={"_target_": Margins}))
    assert ours.run.executor.grouping.most[True] == 4


class Largest(Callback, TorchDispatchMode):
    """Notes the most rows of any matrix of the model's width that a step's passes make."""

    def before_step(self, run):
        run.most_rows, self.run = 0, run
        self.__enter__()

    def after_backward(self, run):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        made = [len(own) for own in tree_leaves(result) if type(own) is torch.Tensor and own.shape[1:] == (32,)]
        self.run.most_rows = max([self.run.most_rows, *made])
        return result


@about_the_cpu
@pytest.mark.parametrize("microbatches", [1, 3, 7])
def test_a_tied_embeddings_gradient_is_never_whole_in_memory(train, monkeypatch, microbatches):
    made, whole = [], chunked_loss.RowGradient.whole
    monkeypatch.setattr(chunked_loss.RowGradient, "whole", lambda self: made.append(self) or whole(self))
    settings = SEVEN | {"callbacks": {"recorder": None, "largest": {"_target_": Largest}}, "clip_grad_norm": None}
    seen = []
    monkeypatch.setattr(Largest, "after_step", lambda self, run: seen.append(run.most_rows))
    train(**settings, swap__microbatches=microbatches)
    train(**settings)
    assert not made and max(seen[:2]) <= 101 and seen[2:] == [259, 259]


class SeesDraws(Callback):
    def on_start(self, run):
        run.draws = []
        run.model.model.layers[1].register_forward_pre_hook(lambda *_: run.draws.append(torch.rand(()).item()))


def test_each_micro_batch_of_each_step_draws_other_numbers_and_the_seed_changes_them(train):
    first, again, other = (train(**SEVEN, seed=seed, callbacks__x={"_target_": SeesDraws}).run for seed in (1, 1, 2))
    assert first.draws == again.draws and len({*first.draws, *other.draws}) == 28


class Normed(HandsThrough):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(8)
        self.embedding.register_forward_hook(lambda layer, args, output: self.norm(output.mT).mT)


class Stashes(HandsThrough):
    def forward(self, input_ids):
        self.scale = input_ids.float().mean() / 100
        return super().forward(input_ids) * self.scale


class Autocasts(HandsThrough):
    def forward(self, input_ids):
        with torch.autocast(input_ids.device.type, torch.bfloat16):
            return super().forward(input_ids).float()


class Anneals(NextToken):
    def __init__(self, model, mesh, recipe):
        super().__init__(model, mesh, recipe)
        self.seen, self.generator = [], torch.Generator().manual_seed(0)

    def loss(self, output, target):
        self.seen.append(1 + torch.rand((), generator=self.generator).item())
        loss, sums = super().loss(output, target)
        return loss * self.seen[-1] / len(self.seen), sums


class Draws(NextToken):
    def loss(self, output, target):
        loss, sums = super().loss(output, target)
        return loss * torch.rand(()).item(), sums


class Clips(Callback):
    def on_start(self, run):
        run.model.model.norm.weight.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))


class Halves(Callback):
    @contextmanager
    def around_microbatch(self, run, is_last):
        yield
        run.model.model.norm.weight.grad /= 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": {"_target_": Normed}}, "each pass changes the model's buffers"),
        ({"model": {"_target_": Stashes}}, "changes Stashes.scale"),
        ({"model": {"_target_": Autocasts}}, "inside a context of its own"),
        ({"objective": {"_target_": Anneals}}, "changes Anneals.seen"),
        ({"objective": {"_target_": Draws}}, "in validation, each micro-batch reads the model on its own"),
        ({"callbacks__x": {"_target_": Clips}}, "a hook on a weight"),
        ({"callbacks__x": {"_target_": Halves}}, "callbacks.x has an around_microbatch"),
    ],
    ids=["batch norm", "stash", "autocast", "state", "draws", "hook", "callback"],
)
def test_what_needs_each_micro_batch_alone_gets_it_and_the_user_is_told(train, seven, caplog, settings, cause):
    assert_same_result(train(**seven, **settings, swap=True), train(**seven, **settings))
    assert cause in caplog.text


class Hides(NextToken):
    """It keeps a pass's value where no attribute shows it."""

    def __init__(self, model, mesh, recipe):
        super().__init__(model, mesh, recipe)
        kept = {}
        model.model.layers[0].register_forward_hook(lambda block, args, output: kept.update(size=output.norm()))
        self.size = lambda: kept.pop("size") if self.pops else kept["size"]

    def loss(self, output, target):
        loss, sums = super().loss(output, target)
        return loss + self.size(), sums


@pytest.mark.parametrize(("pops", "cause"), [(False, "gave other losses"), (True, "two together failed")])
def test_a_value_that_one_pass_would_get_from_another_is_found(train, seven, monkeypatch, caplog, pops, cause):
    monkeypatch.setattr(Hides, "pops", pops, raising=False)
    assert_same_result(*(train(**seven, objective={"_target_": Hides}, swap=swap) for swap in (True, None)))
    assert cause in caplog.text


class HasRoomForThree(Callback):
    def on_start(self, run):
        self.under_way = 0
        run.model.model.layers[0].register_forward_hook(self.enter)
        run.model.model.norm.register_forward_hook(self.leave)

    def enter(self, *call):
        self.under_way += 1
        if self.under_way > 3:
            self.under_way = 0
            raise MemoryError

    def leave(self, *call):
        self.under_way -= 1


def test_groups_that_run_out_of_memory_are_halved_with_the_same_result(train, seven, caplog):
    settings = seven | {"model__config__attention_dropout": 0.1}
    ours = train(**settings, swap=True, callbacks__x={"_target_": HasRoomForThree})
    assert_same_result(ours, train(**settings))
    assert ours.run.executor.grouping.most == {True: 3, False: 3} and "at most 3 micro-batches" in caplog.text


def test_with_no_budget_groups_take_only_memory_that_is_free(train, monkeypatch):
    sizes = []
    for free in (0, 2**23, 2**30):
        monkeypatch.setattr(together, "untaken_bytes", lambda mesh, free=free: free)
        sizes.append(swap_of(train(**SEVEN, peft=True, swap=True)).plan.together)
    assert sizes[0] == 1 < sizes[1] < sizes[2] == 7


@pytest.mark.parametrize(
    ("nbytes", "hiding_tokens", "expected"),
    [
        (1435, 2048, {"together": 1, "recomputed": 8, "offload_activations": True}),
        (1435 + 3 * 45, 2048, {"together": 4, "recomputed": 8, "offload_activations": True}),
        (1435 + 7 * 45, 2048, {"together": 8, "recomputed": 8, "offload_activations": True}),
        (2900, 2048, {"together": 8, "recomputed": 8}),
        # One micro-batch hides its reads, so the memory goes to keeping activations.
        (2835, 64, {"together": 1, "recomputed": 0}),
        # Every block stays, so none is read.
        (3435, 2048, {"together": 1, "recomputed": 0}),
    ],
)
def test_a_budget_buys_larger_groups_first_while_they_save_more_time(nbytes, hiding_tokens, expected):
    sizes = Footprint(64, [200] * 8, [10] * 8, outside=5, in_block=20, in_loss=20, in_validation=0, waiting=40)
    costs = Costs(1000, [100] * 8, 10**6, gradients=0, update=0, footprint=sizes, hiding_tokens=hiding_tokens)
    asked = Plan(1, frozenset(), False, 0, False, together=8)
    assert replace(best_within(nbytes, asked, costs), resident=None) == replace(asked, **expected | {"resident": None})
