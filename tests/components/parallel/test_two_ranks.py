"""Real ranks on gloo, all in one launch, against a single process."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import recipe_engine
from recipe_components.checkpoint import export_checkpoint
from tests import groups, pairs, preferences
from tests.components.parallel import distilling
from tests.components.parallel.launching import outcome, run_cases
from tests.components.parallel.replay import assert_rounds_as_one_process, replayed, rounded
from tests.helpers import ROOT, assert_identical, kept_steps, mixture, read_jsonl, target
from tests.quantized import quantize, save_tiny

REPLICATE, SHARD = {"dp_replicate_size": 2}, {"dp_shard_size": 2}
TENSOR, PIPELINE, CONTEXT, EXPERT = ({axis: 2} for axis in ("tp_size", "pp_size", "cp_size", "ep_size"))
SEQUENCE, INTERLEAVED = TENSOR | {"sequence_parallel": True}, PIPELINE | {"pp_schedule": "interleaved"}
LORA, RECOMPUTED = {"peft": {"rank": 3}}, {"activation_checkpointing": True}
QLORA = LORA | {"quantization": True}
NEW_TOKENS = {"tokenizer__add_tokens": [" times ", "It is"]}
NEFTUNE = {"transforms__noise": {"_target_": "recipe_components.adapters.NEFTune"}}
BALANCED = {"architecture": "mixtral", "objective__aux_loss_coef": 0.5}
BIASED = {
    "architecture": "deepseek_v3",
    "objective__aux_loss_coef": 0.1,
    "callbacks__expert_load": {"bias_update_rate": 0.02},
}
OWN_MODEL = {
    "model__pretrained_model_name_or_path": None,
    "model": {"_target_": "tests.components.parallel.parts.Planned"},
    "step_scheduler__local_batch_size": 1,
}
STREAM = {
    "dataset": {"_target_": "recipe_components.data.HubDataset", "path": None, "name": "${bundled:examples/data}"},
    "dataset__streaming": True,
    "dataloader__shuffle_buffer": 4,
}
GROUPS = {"param_groups": {"last": {"patterns": ["layers.3"], "lr": 0.1}, "head": {"patterns": ["lm_head"], "lr": 0.2}}}

MIXED = {
    "dataset": mixture(
        {
            name: {"_target_": "tests.parts.Rows", "rows": [[7, 8, *range(9, 10 + n)] for n in range(size)]}
            for name, size in (("a", 5), ("b", 2))
        },
        weights={"a": 1, "b": 1},
        loss_weights={"b": 0.3},
    ),
    "step_scheduler__batch_size_ramp": {"start": 1, "increment": 2, "samples": 4},
    "objective__z_loss_coef": 0.01,
}
WATCHED = {
    "callbacks": {name: {"steps": [1]} for name in ("parameter_stats", "activation_stats", "flops", "step_times")}
}
# With two to a step, one rank has an image and the other none, then both have, and then neither has.
SEEING = {"step_scheduler__global_batch_size": 2, "dataloader__shuffle": False, "validation_dataset": None}

# Where weights are rounded, the least difference in one step can tip a code in the next.
ONE_STEP = {"step_scheduler__max_steps": 1, "lr_scheduler": None, "validation_dataset": None}

SMALL = ONE_STEP | {"architecture": "biased"}
# Under tensor parallelism, the cut runs through a group of o_proj and of down_proj.
QAT = {"qat": {"group_size": 32, "export_quantized": False}} | SMALL
SHORT_QLORA = LORA | SMALL | {"quantization__quant_type": "int8"}

DIFFUSION = {"swap": None, "optimizer.eps": 0.1, "step_scheduler": {"global_batch_size": 3, "max_steps": 2}}


def orthonormal(name, **options):
    """With AdamW beside it, because Lion's sign would make much of a rounding error."""
    own = {"_target_": f"recipe_components.optim.{name}", "lr": 0.01, "scalar_optimizer": "adamw", "eps": 1e-4}
    return {"optimizer": own | options}


def generic(**options):
    return {"optimizer": target("GenericOptim", lr=0.1, eps=0.1, rank=3, update_proj_gap=2, **options)}


def part(name, **options):
    return {f"callbacks__{name}": {"_target_": f"tests.components.parallel.parts.{name}", **options}}


BUCKETS = part("SmallBuckets")
SAME_RESULT = {
    "overlap": (REPLICATE, BUCKETS),
    "overlap_off": (REPLICATE, BUCKETS | part("SeesOwnGradients")),
    "overlap_unused": (REPLICATE, BUCKETS | OWN_MODEL),
    "overlap_reentrant": (
        REPLICATE,
        BUCKETS | OWN_MODEL | {"model": {"_target_": "tests.components.parallel.parts.Reentrant"}},
    ),
    "overlap_swap": (REPLICATE, BUCKETS | {"swap": True}),
    "overlap_swap_lora": (REPLICATE, BUCKETS | LORA | RECOMPUTED | {"swap": True}),
    "overlap_out_of_memory": (REPLICATE, BUCKETS | part("FailsHalfway", how="memory")),
    "replicate_muon": (REPLICATE, orthonormal("Muon")),
    "shard_normuon": (SHARD, orthonormal("NorMuon")),
    "shard_dion2": (SHARD, orthonormal("Dion2")),
    "tensor_dion": (TENSOR, orthonormal("Dion", rank_fraction=0.25)),
    "pipeline_muon": (PIPELINE, orthonormal("Muon")),
    "expert_muon": (EXPERT, orthonormal("Muon") | {"architecture": "mixtral"}),
    "shard_automagic": (SHARD, {"optimizer": target("Automagic", lr=1e-3, lr_bump=1e-9, eps=1e-4)}),
    "tensor_generic": (TENSOR, generic(second_moment_type="factored", momentum_type="sm", proj_type="topk")),
    "shard_generic": (SHARD, generic(second_moment_type="sn", momentum_type="sm", proj_type="uniform")),
    "replicate_mixed": (REPLICATE, MIXED),
    "context_mixed": (CONTEXT, MIXED),
    "pipeline_mixed": (PIPELINE, MIXED),
    "replicate": (REPLICATE, {}),
    "shard": (SHARD, {}),
    "tensor": (TENSOR, {}),
    "pipeline": (PIPELINE, {}),
    "context": (CONTEXT, {}),
    "expert": (EXPERT | REPLICATE, BALANCED),
    "replicate_swap": (REPLICATE, {"swap": True}),
    "replicate_swap_lora": ({}, LORA | {"swap__memory": "8GiB"}),
    "replicate_qlora": ({}, LORA | {"quantization": True, "swap": True}),
    "shard_qlora_own_model": (SHARD, OWN_MODEL | ONE_STEP | QLORA | {"peft": {"target_modules": ["up", "down"]}}),
    "pipeline_qlora": (PIPELINE, SHORT_QLORA),
    "context_qlora": (CONTEXT, SHORT_QLORA),
    "expert_qlora": (EXPERT | SHARD, QLORA | {"architecture": "mixtral"} | ONE_STEP),
    "shard_qat": (SHARD, QAT),
    "tensor_qat": (TENSOR, QAT),
    "shard_broken_trial": (SHARD, {"transforms__breaks": {"_target_": "tests.components.parallel.parts.BreaksTrials"}}),
    "pipeline_plain_logits": (PIPELINE, {"objective": {"_target_": "tests.parts.TakesLogits"}}),
    "replicate_own_model": (REPLICATE, OWN_MODEL),
    "replicate_stream": (REPLICATE, STREAM),
    "shard_options": (
        SHARD | {"reshard_after_forward": False, "cpu_offload": True, "defer_gradient_sync": False},
        RECOMPUTED,
    ),
    "shard_dora": (SHARD, LORA | {"peft__use_dora": True, "peft__modules_to_save": ["norm"]}),
    "shard_own_model": (SHARD, OWN_MODEL),
    "shard_own_attention": (SHARD, {"architecture": "gpt_oss", "checkpoint": None}),
    "shard_mixture_lora": (SHARD, BALANCED | LORA | NEW_TOKENS),
    "expert_lora": (EXPERT | SHARD, LORA | {"architecture": "gpt_oss"}),
    "pipeline_tokens_and_noise": (PIPELINE, LORA | NEW_TOKENS | NEFTUNE),
    "tensor_wrapper": (TENSOR, LORA | {"architecture": "mistral3"}),
    "pipeline_wrapper": (PIPELINE, {"architecture": "mistral3"}),
    "tensor_norms_per_head": (TENSOR, {"architecture": "qwen3"}),
    "tensor_lora": (TENSOR, LORA),
    "tensor_own_model": (TENSOR, OWN_MODEL),
    "sequence": (SEQUENCE, {"architecture": "qwen2"} | RECOMPUTED),
    "sequence_lora": (SEQUENCE, LORA),
    "pipeline_given_split": (
        PIPELINE | {"pp_split": [1, 3]},
        {"architecture": "gemma2", "step_scheduler__local_batch_size": 1},
    ),
    "pipeline_lora": (PIPELINE, LORA | {"architecture": "qwen3", "objective__chunked_logits": False}),
    "pipeline_mixture": (PIPELINE, BALANCED),
    "interleaved": (INTERLEAVED, RECOMPUTED | GROUPS | {"step_scheduler__local_batch_size": 1}),
    "context_packs_and_window": (CONTEXT, {"architecture": "mistral", "dataloader__pack_length": 130} | RECOMPUTED),
    "context_mixture": (CONTEXT | EXPERT, BALANCED),
    "expert_router_bias": (EXPERT | SHARD, BIASED | RECOMPUTED),
}
# In 16 bits the order of summation shows.
NEAR_RESULT = {
    "overlap_overflow": (REPLICATE, BUCKETS | part("FailsHalfway", how="overflow") | {"precision": "fp16"}),
    # Under the usual rate, step 3 lands on a spike of the loss, where a CPU's way of rounding moves the gradient by 7%.
    "shard_bf16": (SHARD | {"mixed_precision": True}, {"precision": "bf16", "optimizer": {"lr": 0.05, "eps": 0.1}}),
    "shard_qlora_bf16": (SHARD | {"mixed_precision": True}, SHORT_QLORA | {"precision": "bf16"}),
    "pipeline_fp16": (PIPELINE, {"precision": "fp16"}),
}
# Activations are rounded here, so codes tip even within one step.
ROUNDED = {
    "fp8_tensor": (TENSOR, "tensorwise", {}),
    "fp8_sequence": (SEQUENCE, "rowwise", RECOMPUTED),
    "qat_sequence": (SEQUENCE, 16, {}),
}
REFUSED = {
    "does not divide the model's num_key_value_heads (1)": (TENSOR, {"architecture": "one_key_head"}),
    "GPT2LMHeadModel has none": (TENSOR, {"architecture": "gpt2"}),
    "does not know `mla_kv_a_proj`": (TENSOR, {"architecture": "deepseek_v3"}),
    "cannot train model.layers.0.mlp.act_fn": (TENSOR, {"architecture": "apertus"}),
    "8 features of model.layers.0.self_attn.k_proj, whose kernel needs a multiple of 16": (
        TENSOR,
        {"fp8": {"_target_": "tests.components.parallel.parts.RealFloat8"}},
    ),
    "cannot follow mlp": (SEQUENCE, {"architecture": "mixtral"}),
    "BloomForCausalLM is not one": (PIPELINE, {"architecture": "bloom"}),
    "adds up to 5, and the model has 4 blocks": (PIPELINE | {"pp_split": [2, 3]}, {}),
    "leaves its rank 0 nothing to train": (PIPELINE, {"peft__target_modules": ["layers.3"]}),
    "needs objective.attention_per_example": (CONTEXT, {"architecture": "lfm2"}),
    "LlamaForCausalLM has none": (EXPERT, {}),
}
RESHARDED = {"shard": SHARD, "tensor": TENSOR, "pipeline": PIPELINE, "expert": EXPERT, "dion": SHARD, "qlora": SHARD}
# Checkpoints that come quantized: with rows that GGUF has reordered, and with fused experts.
PACKED = ("gguf_q8_0", "mxfp4")
STOP = {"step_scheduler__max_steps_this_run": 1}
SAVING = {"step_scheduler__ckpt_every_steps": 1}
GOING_BACK = {
    "checkpoint": {"restore_from": "spiked/checkpoints/step_000001", "restore": "all_but_optimizer"},
    "step_scheduler__skip_steps": "2-2",
}
STREAMS = {"device": "cpu", "optimizer": {"lr": 0.1, "eps": 0.1}}
ACCOUNTS = {"transforms__accounts": {"_target_": "tests.components.parallel.parts.Accounts"}}
NOISY = {
    "model__config__attention_dropout": 0.2,
    "callbacks__own": {"_target_": "tests.components.parallel.parts.OwnState"},
}
SAMPLED = {"replicate": REPLICATE, "shard": SHARD, "tensor": TENSOR}
GENERATING = {"shard": SHARD, "tensor": TENSOR, "expert": EXPERT}
PREFERRING = {
    "shard": {"distributed": SHARD},
    "swap": {"distributed": REPLICATE, "swap": True, "models.reference.swap": True},
    "pipeline": {"distributed": PIPELINE},
}

# In steps of 6, 1 and 6 pairs, a rank is left with none. KTO needs two prompts, and so has steps of 4, 3 and 4.
PAIRED = {
    "smoothed_shard": ("smoothed", SHARD, 6),
    "hinge_replicate": ("hinge", REPLICATE, 6),
    "ipo_tensor": ("ipo", TENSOR, 6),
    "orpo_replicate": ("orpo", REPLICATE, 6),
    "simpo_pipeline": ("simpo", PIPELINE, 6),
    "kto_replicate": ("kto", REPLICATE, 4),
    "kto_shard": ("kto", SHARD, 4),
    "reward_shard": ("reward", SHARD, 6),
}


def paired(name, saved_model):
    objective, layout, size = PAIRED[name]
    start = pairs.scoring_model(saved_model()) if objective == "reward" else saved_model()
    own = {"model.pretrained_model_name_or_path": str(start), "callbacks.recorder": None, "distributed": layout}
    return pairs.learning(objective) | own | {"step_scheduler": {"global_batch_size": size, "local_batch_size": 1}}


# In steps of 6, 1 and 6 prompts, a rank is left with none.
GROUPED = {
    "replicate": ("clipped", REPLICATE, 4),
    "shard": ("sequence", SHARD, 6),
    "tensor": ("usual", TENSOR, 6),
}


def grouped(name, saved_model):
    case, layout, size = GROUPED[name]
    own = {"callbacks.recorder": None, "distributed": layout, "step_scheduler.local_batch_size": 2}
    return groups.learning(saved_model(), case, size) | own


def grouped_until(saved_model, step):
    """Under QLoRA, with a stop between two updates."""
    own = {
        "output_dir": "regrouped",
        "step_scheduler.max_steps_this_run": step,
        "validation_dataset.rows": groups.ROWS[:3],
    }
    return grouped("shard", saved_model) | QLORA | own


def growing(saved_model, steps):
    """Each further step has pairs that the reference has not scored."""
    sizes = {"global_batch_size": 3, "local_batch_size": 1, "max_steps": steps}
    return paired("smoothed_shard", saved_model) | {
        "output_dir": "grown",
        "validation_dataset": None,
        "step_scheduler": sizes,
    }


def sampling(prompt="Why?"):
    return STOP | {"callbacks__sample_text": {"prompts": [prompt], "max_new_tokens": 4, "temperature": 0.5}}


EVALUATING = {
    "evaluators__task": {"metrics": ["chrf", "perplexity"], "max_rows": 3, "max_new_tokens": 3, "temperature": 0.5}
}


def sampling_an_image(seeing):
    image = str(ROOT / "examples/shapes/train_00a.png")
    return seeing() | SEEING | sampling({"text": "What?", "image": image})


def generating(name, apart=False):
    callback = {"_target_": "tests.components.parallel.parts.Generates", "apart": apart}
    return STOP | {"callbacks__generates": callback} | ({"architecture": "mixtral"} if name == "expert" else {})


def on_one_rank(does):
    return {"callbacks__one": {"_target_": "tests.components.parallel.parts.OnOneRank", "does": does}}


def resharded(name):
    return {"expert": BIASED, "dion": orthonormal("Dion", rank_fraction=0.25), "qlora": QLORA}.get(name, {})


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in PACKED}
    paths = {kind: quantize(save_tiny(kind, own / "plain"), kind, own / "packed") for kind, own in folders.items()}
    return {kind: LORA | ONE_STEP | {"model__pretrained_model_name_or_path": str(own)} for kind, own in paths.items()}


@pytest.fixture(scope="module")
def launched(recipe, settings, seeing, alone, saved_model, packed, teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    refused = {f"refused_{number}": case for number, case in enumerate(REFUSED.values())}
    cases = SAME_RESULT | NEAR_RESULT | refused
    for name, layout in RESHARDED.items():
        recipe_engine.run(recipe, settings(output_dir=folder / f"to_{name}", **resharded(name), **STOP))
        cases |= {f"to_{name}": (layout, resharded(name)), f"from_{name}": (layout, resharded(name) | STOP)}
    background = {"checkpoint": {"background": True, "keep_last": 1, "remote": str(folder / "copy")}}
    traffic = {
        "callbacks__traffic": {"_target_": "tests.components.parallel.parts.Traffic"},
        "step_scheduler__local_batch_size": 1,
    }
    started = {"peft__adapter_path": str(alone(settings(**LORA)) / "model")}
    cases |= {
        "unbroken": (SHARD, NOISY),
        "stopped": (SHARD, NOISY | on_one_rank("stop") | background | {"step_scheduler__ckpt_every_steps": 1}),
        "fetched": (SHARD, NOISY | background),
        "saved": (REPLICATE, on_one_rank("save")),
        "late": (
            SHARD,
            {
                "checkpoint__background": True,
                "step_scheduler__ckpt_every_steps": 2,
                "callbacks__late": {"_target_": "tests.components.parallel.parts.StopsLate"},
            },
        ),
        "draws": (PIPELINE, {"objective": {"_target_": "tests.components.parallel.parts.Draws"}}),
        "signalled": (PIPELINE, on_one_rank("signal")),
        "relaid": (SHARD, NOISY | STOP),
        "relaid_again": (TENSOR, NOISY | {"output_dir": "relaid"}),
        "spoilt": (SHARD, {"objective": {"_target_": "tests.parts.Scripted", "spoilt": [2]}}),
        **{f"accounts_{name}": (RESHARDED[name], ACCOUNTS | STOP) for name in ("shard", "tensor", "pipeline")},
        "accounts_qlora": (SHARD, QLORA | ACCOUNTS | sampling()),
        **{f"packed_{kind}": (SHARD | {"cpu_offload": True}, packed[kind] | RECOMPUTED | ACCOUNTS) for kind in PACKED},
        **{name: (layout, replayed(rounding) | SMALL | more) for name, (layout, rounding, more) in ROUNDED.items()},
        "traffic_replicate": (REPLICATE, traffic),
        "traffic_deferred": (SHARD, traffic),
        "traffic_each": (SHARD | {"defer_gradient_sync": False}, traffic),
        **{f"watched_{name}": (RESHARDED[name], WATCHED) for name in ("shard", "tensor", "pipeline")},
        "seeing_shard": (SHARD, seeing() | SEEING),
        "seeing_replicate": (REPLICATE, seeing() | SEEING | BUCKETS),
        "seeing_lora": (SHARD, seeing() | SEEING | LORA),
        **{f"sampled_{name}": (layout, sampling() | EVALUATING) for name, layout in SAMPLED.items()},
        **{f"generated_{name}": (layout, generating(name, name == "shard")) for name, layout in GENERATING.items()},
        "sampled_image": (SHARD, sampling_an_image(seeing)),
        "spiked": (SHARD, SAVING),
        "gone_back": (SHARD, SAVING | GOING_BACK | {"output_dir": "spiked"} | STOP),
        "gone_back_before": (SHARD, SAVING | GOING_BACK | {"output_dir": "spiked"}),
        "fp8_gathered": (SHARD, {"fp8": True}),
        "fp8_plain": (SHARD, {"fp8__fsdp_all_gather": False}),
        "adapter_tensor": (TENSOR, started),
        "adapter_pipeline": (PIPELINE, started),
    }
    overrides = {name: settings(distributed=case[0], **case[1]) for name, case in cases.items()}
    preferring = preferences.overrides(saved_model(), folder) | {"recipe_path": preferences.RECIPE, "device": "cpu"}
    overrides |= {f"preference_{name}": preferring | more for name, more in PREFERRING.items()}
    overrides |= distilling.overrides(teacher)
    overrides |= {f"paired_{name}": paired(name, saved_model) for name in PAIRED}
    overrides["paired_qlora"] = paired("kto_shard", saved_model) | QLORA
    overrides |= {f"paired_to_{step}": growing(saved_model, step) for step in (1, 2)}
    overrides |= {f"grouped_{name}": grouped(name, saved_model) for name in GROUPED}
    overrides["regrouped"] = grouped_until(saved_model, 3)
    overrides["streams"] = {"recipe_path": "smoke/mixed_streams", **STREAMS, "step_scheduler.max_steps_this_run": 2}
    run_cases(2, recipe, overrides | {"diffusion": {"recipe_path": "smoke/diffusion_lora", **DIFFUSION}}, folder)
    return folder


def summary_of(launched, name):
    outcome(launched, name)
    return json.loads((launched / name / "summary.json").read_text())


@pytest.mark.parametrize("name", SAME_RESULT)
def test_a_layout_gives_the_weights_and_logs_of_one_process(launched, settings, alone, assert_same_result, name):
    layout, options = SAME_RESULT[name]
    assert_same_result(launched / name, alone(settings(**options)))
    sizes = summary_of(launched, name)["distributed"]
    assert all(sizes[axis] == size for axis, size in layout.items() if axis in sizes)


@pytest.mark.parametrize("name", distilling.CASES)
def test_distillation_gives_the_weights_of_a_plain_loop(launched, saved_model, teacher, examples, name):
    distilling.assert_as_a_plain_loop(launched, name, saved_model(), teacher, examples)


def test_ranks_go_back_once_as_one_process_does(launched, settings, alone):
    assert outcome(launched, "gone_back_before")["error"] is None
    fork = settings(**GOING_BACK, checkpoint__restore_from=str(launched / "spiked/checkpoints/step_000001"))
    ours, theirs = (load_file(own / "model/model.safetensors") for own in (launched / "spiked", alone(fork)))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    assert [path.name for path in launched.glob("spiked/checkpoints/rolled_back_*")] == ["rolled_back_1"]


def test_a_mixture_of_streams_begun_on_two_ranks_ends_on_one_as_with_any_micro_batch(launched):
    assert summary_of(launched, "streams")["step"] == 2
    recipe_engine.run("smoke/mixed_streams", STREAMS | {"output_dir": launched / "streams"})
    other = recipe_engine.run("smoke/mixed_streams", STREAMS | {"step_scheduler.local_batch_size": 3}).output_dir
    ours, theirs = (load_file(own / "model/adapter_model.safetensors") for own in (launched / "streams", other))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", PREFERRING)
def test_the_examples_preference_loss_gives_the_weights_of_a_plain_loop(launched, saved_model, name):
    assert outcome(launched, f"preference_{name}")["error"] is None
    ours = load_file(launched / f"preference_{name}/model/model.safetensors")
    torch.testing.assert_close(ours, preferences.plain_loop(saved_model()), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", PAIRED)
def test_a_preference_objective_gives_the_weights_and_metrics_of_a_plain_loop(launched, saved_model, name):
    assert outcome(launched, f"paired_{name}")["error"] is None
    (objective, _, size), folder = PAIRED[name], launched / f"paired_{name}"
    expected = pairs.plain_loop(objective, Path(paired(name, saved_model)["model.pretrained_model_name_or_path"]), size)
    logs = (read_jsonl(folder / f"{split}.jsonl") for split in ("training", "validation"))
    pairs.assert_as_plain(load_file(folder / "model/model.safetensors"), *logs, expected)


@pytest.mark.parametrize("name", GROUPED)
def test_grpo_gives_the_weights_and_metrics_of_a_plain_loop_on_one_processs_draws(launched, saved_model, alone, name):
    assert outcome(launched, f"grouped_{name}")["error"] is None
    _, drawn = groups.drawn_in(lambda: alone(grouped(name, saved_model)), Path("drawn.jsonl").absolute())
    folder, expected = launched / f"grouped_{name}", groups.plain_loop(GROUPED[name][0], saved_model(), drawn)
    groups.assert_as_plain(
        load_file(folder / "model/model.safetensors"), read_jsonl(folder / "training.jsonl"), expected
    )


def test_one_process_takes_up_the_rollouts_of_shards_between_two_updates(launched, recipe, saved_model):
    assert outcome(launched, "regrouped")["error"] is None
    settings = grouped_until(saved_model, None) | {"distributed": None}
    runs = [recipe_engine.run(recipe, settings | {"output_dir": own}) for own in (launched / "regrouped", "new")]
    torch.testing.assert_close(
        *(load_file(own.output_dir / "model/adapter_model.safetensors") for own in runs), rtol=0, atol=1e-5
    )
    rewards = [[line["reward/mean"] for line in read_jsonl(own.output_dir / "validation.jsonl")] for own in runs]
    assert rewards[0] == pytest.approx(rewards[1])


def test_shards_of_qlora_are_their_own_reference_as_in_one_process(launched, saved_model, alone):
    expected = alone(paired("kto_shard", saved_model) | QLORA)
    ours, theirs = (load_file(own / "model/adapter_model.safetensors") for own in (launched / "paired_qlora", expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_dpo_keeps_its_reference_when_it_is_made_longer_on_two_ranks_and_on_one(launched, recipe, saved_model):
    assert outcome(launched, "paired_to_2")["error"] is None
    settings = growing(saved_model, 3) | {"distributed": None}
    grown, unbroken = (recipe_engine.run(recipe, settings | {"output_dir": own}) for own in (launched / "grown", "new"))
    weights = (load_file(own.output_dir / "model/model.safetensors") for own in (grown, unbroken))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", [*SAMPLED, "image"])
def test_ranks_give_the_samples_and_the_result_of_one_process(launched, settings, seeing, alone, name):
    assert outcome(launched, f"sampled_{name}")["error"] is None
    folders = (
        launched / f"sampled_{name}",
        alone(settings(**sampling_an_image(seeing) if name == "image" else sampling() | EVALUATING)),
    )
    ours, theirs = ([line["text"] for line in read_jsonl(folder / "samples.jsonl")] for folder in folders)
    assert ours == theirs and all(ours)
    torch.testing.assert_close(*(stock_weights(folder) for folder in folders), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", SAMPLED)
def test_ranks_give_the_replies_and_the_scores_of_one_process(launched, settings, alone, name):
    folders = launched / f"sampled_{name}", alone(settings(**sampling() | EVALUATING))
    ours, theirs = (read_jsonl(folder / "evaluations/task/step_000000.jsonl") for folder in folders)
    assert [line["completion"] for line in ours] == [line["completion"] for line in theirs] and len(ours) == 3
    assert [line["scores"] for line in ours] == [pytest.approx(line["scores"], rel=1e-4) for line in theirs]


@pytest.mark.parametrize("name", GENERATING)
def test_ranks_that_share_a_model_batch_their_replies_as_one_process(launched, settings, alone, name):
    assert outcome(launched, f"generated_{name}")["error"] is None
    folders = launched / f"generated_{name}", alone(settings(**generating(name)))
    ours, theirs = (json.loads((folder / "replies.json").read_text()) for folder in folders)
    assert ours == theirs and len({len(tokens) for own in ours[0] for tokens, _ in own}) > 1


def stock_weights(folder):
    kind = AutoModelForImageTextToText if (folder / "model/processor_config.json").exists() else AutoModelForCausalLM
    return kind.from_pretrained(folder / "model").state_dict()


def test_weights_gathered_in_float8_give_the_same_result(launched, assert_same_result):
    assert_same_result(launched / "fp8_gathered", launched / "fp8_plain")


@pytest.mark.parametrize("name", ROUNDED)
def test_cut_layers_round_as_whole_ones(launched, settings, alone, saved_model, name):
    expected = alone(settings(**rounded(ROUNDED[name][1]) | SMALL))
    assert_rounds_as_one_process(launched / name, expected, saved_model("biased"))


@pytest.mark.parametrize("kind", PACKED)
def test_a_quantized_checkpoint_is_sharded_as_its_bytes(launched, settings, alone, assert_same_result, packed, kind):
    assert_same_result(launched / f"packed_{kind}", whole := alone(settings(**packed[kind] | ACCOUNTS)))
    assert_halves(summary_of(launched, f"packed_{kind}"), whole, "packed")


def test_under_qlora_each_rank_reads_and_holds_half(launched, settings, alone, assert_same_result):
    assert_same_result(launched / "accounts_qlora", whole := alone(settings(**QLORA | ACCOUNTS | sampling())))
    assert_halves(summary_of(launched, "accounts_qlora"), whole, "packed", "read")
    ours, theirs = (read_jsonl(folder / "samples.jsonl")[0]["text"] for folder in (launched / "accounts_qlora", whole))
    assert ours == theirs != ""


def assert_halves(summary, alone, *keys):
    for key in keys:
        (whole,) = json.loads((alone / "summary.json").read_text())[key]
        assert whole > 0 and summary[key] == pytest.approx([whole / 2] * 2, rel=0.01), key


@pytest.mark.parametrize("name", NEAR_RESULT)
def test_16_bits_give_nearly_those(launched, settings, alone, assert_same_result, name):
    assert_same_result(launched / name, alone(settings(**NEAR_RESULT[name][1])), tolerance=5e-3)


def test_the_compared_runs_clip_and_move_their_weights_far_more_than_the_tolerance(settings, alone, saved_model):
    folder = alone(settings())
    assert {line["grad_norm"] > 6 for line in read_jsonl(folder / "training.jsonl")} == {True, False}
    before, after = (load_file(place / "model.safetensors") for place in (saved_model(), folder / "model"))
    assert min((after[name] - before[name]).abs().max() for name in before) > 1e-3


@pytest.mark.parametrize("reason", REFUSED)
def test_a_model_that_does_not_suit_the_layout_is_refused(launched, reason):
    name = f"refused_{list(REFUSED).index(reason)}"
    error = outcome(launched, name)["error"]
    assert error.startswith("RecipeError") and reason in error and not (launched / name).exists()


@pytest.mark.parametrize("name", RESHARDED)
def test_a_run_goes_on_from_one_rank_to_two_and_from_two_to_one(
    launched, recipe, settings, alone, assert_same_result, name
):
    unbroken = alone(settings(**resharded(name)))
    assert_same_result(launched / f"to_{name}", unbroken)
    assert summary_of(launched, f"from_{name}")["step"] == 1
    recipe_engine.run(recipe, settings(output_dir=launched / f"from_{name}", **resharded(name)))
    assert_same_result(launched / f"from_{name}", unbroken)


@pytest.mark.parametrize(("case", "options"), [("tensor_lora", LORA), ("to_qlora", QLORA)])
def test_a_checkpoint_of_several_ranks_exports_to_one_stock_folder(launched, settings, alone, tmp_path, case, options):
    outcome(launched, case)
    for source, name in ((launched / case, "ours"), (alone(settings(**options)), "alone")):
        export_checkpoint(source, tmp_path / name, merge=True)
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "alone"))
    assert ours.keys() == theirs.keys() and max((ours[key] - theirs[key]).abs().max() for key in ours) < 1e-5


@pytest.mark.parametrize("name", ["adapter_tensor", "adapter_pipeline"])
def test_training_starts_from_a_stock_adapter(launched, settings, alone, assert_same_result, name):
    assert_same_result(launched / name, alone(settings(peft__adapter_path=str(alone(settings(**LORA)) / "model"))))


def test_a_stop_on_one_rank_stops_all_and_the_same_layout_resumes_bit_for_bit(launched):
    stopped = summary_of(launched, "stopped")
    assert (stopped["step"], stopped["reason"], kept_steps(launched / "stopped")) == (2, "rank 1 has had enough", [2])
    assert stopped["resume_command"].endswith("--nproc-per-node 2")
    assert summary_of(launched, "fetched")["status"] == "finished"
    assert_identical(*(load_file(launched / name / "model/model.safetensors") for name in ("fetched", "unbroken")))
    ours, theirs = (read_jsonl(launched / name / "training.jsonl") for name in ("fetched", "unbroken"))
    assert [line["own/totals"] for line in ours] == [line["own/totals"] for line in theirs]
    assert len(set(json.loads(ours[-1]["own/totals"]))) == 2, "the ranks draw differently"


def test_a_request_or_a_signal_on_one_rank_holds_for_all(launched):
    assert outcome(launched, "signalled")["error"] == "Signalled: 138"
    assert (kept_steps(launched / "saved"), kept_steps(launched / "signalled")) == ([2, 3], [2])


def test_a_stop_that_reaches_one_rank_as_a_background_save_begins_is_no_deadlock(launched):
    assert (summary_of(launched, "late")["status"], kept_steps(launched / "late")) == ("stopped", [2])


def test_a_pipelines_ranks_draw_alike_when_they_prepare_a_micro_batch(launched):
    outcome(launched, "draws")
    assert [line["num_differing"] for line in read_jsonl(launched / "draws/training.jsonl")] == [0, 0, 0]


def test_state_that_cannot_follow_a_new_layout_is_named(launched):
    said = outcome(launched, "relaid_again")
    assert said["error"] is None and any("callbacks.own differed between" in line for line in said["warnings"])


def test_all_ranks_skip_a_step_that_is_not_finite(launched):
    assert summary_of(launched, "spoilt")["skipped_steps"] == 1


def test_each_rank_reads_and_holds_only_its_share(launched, saved_model):
    sizes = {name: tensor.nbytes for name, tensor in load_file(saved_model() / "model.safetensors").items()}
    whole, embedding = sum(sizes.values()), sizes["model.embed_tokens.weight"]
    matrices = sum(size for name, size in sizes.items() if "proj" in name)
    for name, together in (("shard", whole), ("tensor", 2 * whole - matrices), ("pipeline", whole + embedding)):
        summary = summary_of(launched, f"accounts_{name}")
        assert summary["read"] == summary["held"] and sum(summary["held"]) == together
        assert max(summary["held"]) < whole


def test_gradients_travel_once_a_step_however_many_micro_batches_it_has(launched):
    """The first step has three micro-batches on each rank, and the second one."""
    sharded_units = 5
    for name, more in (("replicate", 0), ("deferred", 0), ("each", 2 * sharded_units)):
        first, second, _ = summary_of(launched, f"traffic_{name}")["sums"]
        assert first - more == second > 0


def test_replicas_send_their_buckets_during_the_backward_pass_and_no_bit_changes(launched):
    def early(name):
        return summary_of(launched, name)["early"]

    # A bucket for each of the 29 matrices, and 4 for the norms between them. Step 2 has a filler batch.
    assert early("overlap") == early("overlap_out_of_memory") == [[33, 33]] * 3
    assert summary_of(launched, "overlap_out_of_memory")["passes"] == [0, 2 + 3], "only rank 1 took step 1 again"
    assert early("overlap_overflow")[0][0] >= 2 * 33
    assert early("overlap_off") == [[0, 0]] * 3
    assert all(min(early(f"overlap_{name}")[0]) > 1 for name in ("swap", "swap_lora", "reentrant"))
    with_image, without = sorted(early("seeing_replicate")[0], reverse=True)
    assert with_image > without > 0
    assert_identical(*(load_file(launched / name / "model/model.safetensors") for name in ("overlap", "overlap_off")))


@pytest.mark.parametrize("name", ["seeing_shard", "seeing_replicate"])
def test_a_rank_may_have_no_image_while_another_has(launched, settings, seeing, alone, name):
    assert outcome(launched, name)["error"] is None
    folders = launched / name, alone(settings(**seeing() | SEEING))
    ours, theirs = (AutoModelForImageTextToText.from_pretrained(folder / "model").state_dict() for folder in folders)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_it_may_also_under_an_adapter_whose_embedding_is_frozen(launched, settings, seeing, alone):
    assert outcome(launched, "seeing_lora")["error"] is None
    folders = launched / "seeing_lora", alone(settings(**seeing() | SEEING | LORA))
    torch.testing.assert_close(
        *(load_file(item / "model/adapter_model.safetensors") for item in folders), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("name", ["shard", "tensor", "pipeline"])
def test_diagnostics_of_a_split_model_are_those_of_one_process(launched, settings, alone, name):
    assert outcome(launched, f"watched_{name}")["error"] is None
    folders = launched / f"watched_{name}/diagnostics", alone(settings(**WATCHED)) / "diagnostics"
    ours, theirs = (read_jsonl(folder / "parameters.jsonl")[0]["parameters"] for folder in folders)
    assert ours == {
        key: {kind: pytest.approx(item, rel=1e-3, abs=1e-7) for kind, item in own.items()}
        for key, own in theirs.items()
    }
    # How many positions there are depends on which examples share their beginnings in a micro-batch.
    ours, theirs = (read_jsonl(folder / "activations.jsonl")[0]["modules"] for folder in folders)
    assert {key: own["max_abs"] for key, own in ours.items()} == pytest.approx(
        {key: own["max_abs"] for key, own in theirs.items()}, rel=1e-4
    )
    ours, theirs = (read_jsonl(folder / "flops.jsonl")[0]["flops"] for folder in folders)
    assert ours == pytest.approx(theirs, rel=0.1 * (name == "shard"))
    (times,) = read_jsonl(folders[0] / "times_rank_1.jsonl")
    assert 0 < times["communication_s"] < times["step_s"]


def test_a_sharded_denoiser_gives_the_adapter_of_one_process(launched):
    assert outcome(launched, "diffusion")["error"] is None
    folders = launched / "diffusion", recipe_engine.run("smoke/diffusion_lora", DIFFUSION).output_dir
    ours, theirs = (load_file(folder / "model/pytorch_lora_weights.safetensors") for folder in folders)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-7)
    assert (folders[0] / "samples/step_000002_1.png").exists()
