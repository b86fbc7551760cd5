import json
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from recipe_components.checkpoint import export_checkpoint
from recipe_components.export.gguf.families import FAMILIES
from recipe_components.verification import verify
from recipe_components.verification.llama_cpp import serving
from tests.helpers import chat, folder_contents, require_program
from tests.small_tokenizers import SIZE, TEXTS, UNSEEN, small_tokenizer

# Weights so large that attention is sharp, and a wrong rotation shows.
TINY = {"vocab_size": SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15, "max_position_embeddings": 512}
TINY |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 8.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.3, 1.7, 2, 3, 4], "long_factor": [9.0] * 6}
GEMMA3 = GEMMA | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
}


def rope(**settings):
    return {"rope_parameters": {"rope_theta": 500.0, "original_max_position_embeddings": 32, **settings}}


MODELS = {
    "llama": ("smollm", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama 3": ("llama3", rope(**LLAMA3)),
    "mistral": ("tekken", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}}),
    "mixtral": ("llama", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", rope(rope_type="yarn", factor=16.0)),
    "qwen2_moe": ("qwen2", EXPERTS | {"shared_expert_intermediate_size": 64, "tie_word_embeddings": True}),
    "qwen3": ("qwen2", {"head_dim": 32} | rope(rope_type="yarn", factor=16.0, attention_factor=1.5)),
    "qwen3_moe": ("qwen2", EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": ("gemma", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3_text": ("gemma", GEMMA3),
    "phi": ("gpt2", {}),
    "phi3": ("llama", {}),
    "phi3 long": (
        "o200k",
        {"original_max_position_embeddings": 256, "rope_parameters": LONG | {"partial_rotary_factor": 0.75}},
    ),
}
TOKENS = torch.randint(7, 500, (48,), generator=torch.Generator().manual_seed(0)).tolist()
LENGTHS = (1, 7, 30, 48)


@pytest.fixture
def family_run(train, tmp_path):
    def run(name, config=None, **settings):
        tokenizer, own = MODELS[name]
        torch.manual_seed(0)
        shape = AutoConfig.for_model(name.split()[0], **json.loads(json.dumps(TINY | own | (config or {}))))
        if name == "gemma3_text" and settings.pop("wrapped", False):
            eyes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            shape = AutoConfig.for_model("gemma3", text_config=shape.to_dict(), vision_config=eyes)
        model = AutoModelForCausalLM.from_config(shape, attn_implementation="eager")
        with torch.no_grad():
            for parameter in (own for own in model.parameters() if own.ndim == 1):
                parameter += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(tmp_path / "base")
        small_tokenizer(tokenizer).save_pretrained(tmp_path / "tokenizer")
        return train(
            model={"pretrained_model_name_or_path": str(tmp_path / "base"), "attn_implementation": "eager"},
            tokenizer={"_target_": "recipe_components.models.Tokenizer"},
            tokenizer__pretrained_model_name_or_path=str(tmp_path / "tokenizer"),
            step_scheduler__max_steps=1,
            **settings,
        )

    return run


@pytest.fixture
def llama_server():
    require_program("llama-server")
    return lambda model, adapter=None: serving(Path(model), adapter and Path(adapter), 256)


@torch.no_grad()
def largest_gap(ask, trained):
    """Between llama.cpp's log-probabilities and the run's, for the likeliest tokens after several prefixes."""
    own, gaps = trained.run.model.eval()(torch.tensor([TOKENS])).logits[0].log_softmax(-1), []
    for length in LENGTHS:
        # The bias makes the drawn token a whole character, without which the server leaves the probabilities out.
        forcing = {"logit_bias": [[trained.run.tokenizer.convert_tokens_to_ids("a"), 1e4]], "temperature": 0}
        (answer,) = ask("/completion", {"prompt": TOKENS[:length], "n_predict": 1, "n_probs": 50, **forcing})[
            "completion_probabilities"
        ]
        assert len(answer["top_logprobs"]) == 50
        gaps += [abs(token["logprob"] - float(own[length - 1, token["id"]])) for token in answer["top_logprobs"]]
    return max(gaps)


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_each_familys_log_probabilities_tokens_and_prompt(family_run, llama_server, name):
    trained = family_run(name, peft={"rank": 4})
    tokenizer, messages = trained.run.tokenizer, chat("Hi ", TEXTS[0], TEXTS[3])
    export_checkpoint(trained.folder, "out", merge=True, format="gguf", quantize="f32")
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    with llama_server("out/model.gguf") as ask:
        assert largest_gap(ask, trained) < 0.02
        for text in (*TEXTS, UNSEEN, "a<think>b <|im_end|> c"):
            text = f"<|im_start|>{text}"
            assert ask("/tokenize", {"content": text})["tokens"] == tokenizer.encode(text, add_special_tokens=False)
        asked = {"content": ask("/apply-template", {"messages": messages})["prompt"], "add_special": True}
        assert ask("/tokenize", asked)["tokens"] == tokenizer.encode(prompt, add_special_tokens=False)
        for stop in ("</s>", "<|im_end|>"):
            forcing = {"logit_bias": [[tokenizer.convert_tokens_to_ids(stop), 1e4]], "n_predict": 4}
            assert ask("/completion", {"prompt": TOKENS, **forcing})["stop_type"] == "eos"
    assert {name.split()[0] for name in MODELS} == FAMILIES.keys()


def test_the_comparison_notices_rows_in_the_wrong_order(family_run, llama_server, monkeypatch, cli):
    trained = family_run("llama 3")
    monkeypatch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], interleaves=False))
    result = cli("export", trained.folder, "--to", "out", "--format", "gguf")
    assert result.status == 1 and "llama.cpp: loss" in result.err
    with llama_server("out/model.gguf") as ask:
        assert largest_gap(ask, trained) > 0.5


def test_a_gemma_that_sees_images_gives_its_language_model(family_run, llama_server):
    trained = family_run("gemma3_text", wrapped=True, peft={"rank": 4, "target_modules": ["language_model"]})
    export_checkpoint(trained.folder, "out", merge=True, format="gguf", quantize="f32")
    with llama_server("out/model.gguf") as ask:
        assert largest_gap(ask, trained) < 0.02
    assert not verify(trained.folder, "out").failures


@pytest.mark.parametrize("name", ["llama 3", "phi3"])
def test_a_gguf_lora_turns_its_base_into_the_trained_model(family_run, llama_server, name):
    trained = family_run(name, peft={"rank": 4, "alpha": 12})
    export_checkpoint(trained.folder, "out", format="gguf", quantize="f32", with_base=True)
    with llama_server("out/base.gguf", "out/adapter.gguf") as adapted, llama_server("out/base.gguf") as bare:
        assert largest_gap(adapted, trained) < 0.02 < largest_gap(bare, trained) / 10
    assert "FROM ./base.gguf\nADAPTER ./adapter.gguf\n" in Path("out/Modelfile").read_text()
    export_checkpoint(trained.folder, "alone", format="gguf")
    assert [path.name for path in Path("alone").glob("*.gguf")] == ["adapter.gguf"]
    assert not verify(trained.folder, "out").failures and not verify(trained.folder, "alone").failures


@pytest.mark.parametrize(
    ("quantize", "types", "tolerance"),
    [
        ("f16", {"F16"}, 0.05),
        ("bf16", {"BF16"}, 0.3),
        ("q8_0", {"Q8_0"}, 0.5),
        ("q4_0", {"Q4_0", "Q8_0"}, 2),
        ("Q4_K_M", {"Q4_K", "Q6_K"}, 2),
    ],
)
def test_each_quantization_runs_in_llama_cpp_and_is_told_from_damage(
    family_run, llama_server, cli, quantize, types, tolerance
):
    wide = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "initializer_range": 0.03}
    trained = family_run("qwen3_moe", wide | {"head_dim": 64, "num_experts": 2}, optimizer__lr=1e-4)
    result = cli("export", trained.folder, "--to", "out", "--format", "gguf", "--quantize", quantize)
    assert result.status == 0 and "left out" not in result.out and "the run's, rounded" in result.out
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader("out/model.gguf").tensors} == types | {"F32"}
    assert sorted(path.name for path in Path("out").iterdir()) == [
        *("Modelfile", "README.md", "model.gguf", "recipe_run.json")
    ]
    with llama_server("out/model.gguf") as ask:
        assert largest_gap(ask, trained) < tolerance


@pytest.mark.parametrize(
    ("architecture", "settings", "words", "cause"),
    [
        ("gpt2", {}, "", "convert_hf_to_gguf.py"),
        ("gemma2", {}, "", "query_pre_attn_scalar is not 8"),
        ("llama", {"model__config__hidden_act": "relu"}, "", "its activation is relu"),
        ("llama", {"peft__use_dora": True}, "", "no place for DoRA's lengths. Add --merge."),
        ("llama", {"peft__target_modules": ["lm_head"]}, "", "no place for lm_head.weight"),
        ("mixtral", {"peft": True}, "", "Add --merge."),
        ("llama", {"peft": True}, "--quantize q8_0", "Add --merge, or --with-base."),
        ("llama", {}, "--with-base", "this export is a whole model"),
        ("llama", {}, "--dtype fp16", "Use --quantize f16."),
        ("llama", {}, "--quantize q4_k_m", "needs llama.cpp's llama-quantize"),
        ("llama", {}, "--quantize q8_0 --format hf", "Add --format gguf."),
        ("llama", {"optimizer__lr": 1e5}, "", "beyond the range of f16. Choose bf16."),
    ],
)
def test_what_gguf_cannot_hold_is_refused_and_nothing_is_written(
    train, cli, monkeypatch, architecture, settings, words, cause
):
    trained = train(architecture, step_scheduler__max_steps=1, **settings)
    monkeypatch.setenv("PATH", "")
    before = folder_contents(Path())
    result = cli("export", trained.folder, "--to", "out", "--format", "gguf", *words.split())
    assert result.status == 2 and cause in result.err and folder_contents(Path()) == before


def test_a_file_of_a_family_that_is_not_written_here_is_judged_in_llama_cpp(family_run, cli, monkeypatch):
    require_program("llama-server")
    run = family_run("qwen2", optimizer__lr=0.05).folder
    export_checkpoint(run, "out", format="gguf")
    monkeypatch.delitem(FAMILIES, "qwen2")
    result = cli("verify", run, "out/model.gguf")
    assert result.status == 0 and "left out  weights" in result.out and "llama.cpp    loss" in result.out
    field = gguf.GGUFReader("out/model.gguf", "r+").fields["qwen2.rope.freq_base"]
    field.parts[field.data[0]][0] = 2
    assert cli("verify", run, "out/model.gguf").status == 1
