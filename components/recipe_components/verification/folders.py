"""Verifies a folder for transformers or peft."""

import gc
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recipe_components.adapters.merging import lora_layers
from recipe_components.adapters.spelling import PREFIX
from recipe_components.building.built_model import NamedWeights
from recipe_components.export.config_files import older_rope
from recipe_components.export.trained import Trained
from recipe_components.generation.saved_model import CLASSIFYING, SavedModel
from recipe_components.lm.generation import stop_tokens_for
from recipe_components.models.info import ModelInfo
from recipe_components.models.pretrained import Document, differences, is_part, read_json, settings_of
from recipe_components.models.pretrained_weights import PretrainedWeights
from recipe_components.storage.safetensors_files import index_safetensors
from recipe_components.storage.tensor_files import StoredTensor, on_demand
from recipe_components.traits import QUANTIZED
from recipe_components.verification.findings import Findings
from recipe_components.verification.reference import Reference
from recipe_components.verification.scores import judge_scores, score
from recipe_components.verification.tensors import Likeness, judge_tensors, likeness
from recipe_components.verification.wording import check_modelfile, check_stops, check_template, check_tokens
from recipe_engine import RecipeError
from recipe_engine.errors import first_line, some

# Whether a head is tied shows in the weights, and quantization in the behaviour.
_SEEN_ELSEWHERE = ("tie_word_embeddings", "quantization_config")
# These change nothing that an adapter computes, or are checked by what they lead to.
_BESIDE_AN_ADAPTER = re.compile(
    "base_model_name_or_path|revision|inference_mode|peft_version|auto_mapping|task_type|lora_dropout|.*_modules"
)
_TORCHAO_BITS = 4


def verify_folder(findings: Findings, reference: Reference, folder: Path) -> None:
    try:
        options, sees_images = reference.run.recipe.specs["model"].options, reference.trained.processor is not None
        saved = SavedModel(str(folder), reference.mesh, options, sees_images)
        _check_config(findings, reference.trained, saved, folder)
        _check_wording(findings, reference, saved, folder)
        weights = (_check_adapter if saved.adapter else _check_whole)(findings, reference.trained, saved)
    except Exception as error:  # The libraries raise types of their own on a damaged file.
        return findings.add("FAILED", "loading", f"{first_line(error)}.")
    layers, own = set(lora_layers(reference.trained.model.module)) if saved.adapter else set(), reference.release()
    with ExitStack() as stack:
        try:
            model = saved.load(reference.room, stack)
            found, strays = score(model, reference.samples, reference.mesh), layers ^ set(lora_layers(model))
        except Exception as error:
            return findings.add("FAILED", "loading", f"{first_line(error)}.")
    del model
    gc.collect()
    if strays:
        findings.add("FAILED", "adapter", f"its target_modules and the run's differ in {some(sorted(strays))}.")
    judge_scores(findings, found, own, weights, reference.base_scores)
    if saved.is_kept_packed:
        findings.add("left out", "stock loader", f"its base is in {saved.method}, and was read as in training.")
    elif not saved.fits(reference.room):
        text = "the model is too large to load whole, so it was swapped. Verify it with more --memory."
        findings.add("left out", "stock loader", text)


def _check_config(findings: Findings, trained: Trained, saved: SavedModel, folder: Path) -> None:
    config: Any = trained.model.module.config
    found = saved.config if type(saved.config) is type(config) else saved.config.get_text_config()
    own, theirs = _flat(settings_of(config)), _flat(settings_of(found))
    changed = [key for key in differences(theirs, own) if not key.endswith(_SEEN_ELSEWHERE)]
    problems = [f"{key} is {theirs.get(key)}, and the run's is {own[key]}" for key in changed]
    if not saved.adapter:
        problems += _older_spelling(findings, config.get_text_config(), read_json(folder / "config.json"))
        # Ollama, vLLM and llama.cpp's converter choose the model by this.
        if (kind := type(trained.model.module).__name__) not in (named := saved.config.architectures or [kind]):
            problems.append(f"architectures is {named}, and the run's model is a {kind}")
    findings.judge("config", some(problems) + "." if problems else None, "is the run's.")


def _flat(settings: Document, prefix: str = "") -> Document:
    flat: Document = {}
    for key, value in settings.items():
        is_nested = is_part(value) or ("rope_parameters" in prefix + key and isinstance(value, dict))
        flat |= _flat(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
    return flat


def _older_spelling(findings: Findings, config: Any, document: Document) -> list[str]:
    """transformers 4 and Ollama read only `rope_theta`, so a folder can be right here and wrong there."""
    text, theta = document.get("text_config", document), older_rope(config).get("rope_theta")
    if theta and "rope_parameters" in text and "rope_theta" not in text:
        findings.add("warning", "config", "it has no rope_theta, so transformers 4 and Ollama would guess one.")
    is_wrong = theta and "rope_parameters" in text and text.get("rope_theta", theta) != theta
    return [f"rope_theta is {text['rope_theta']}, and the run's is {theta}"] if is_wrong else []


def _check_wording(findings: Findings, reference: Reference, saved: SavedModel, folder: Path) -> None:
    trained = reference.trained
    if not trained.has_stock_tokenizer:
        return findings.add("left out", "tokens", "the run has no tokenizer of transformers.")
    if saved.tokenizer is None:
        return findings.add("FAILED", "tokens", "it has no tokenizer files.")
    check_tokens(findings, trained, saved.tokenizer, reference.texts)
    if saved.auto_class == CLASSIFYING:
        return
    if not trained.prompting.is_plain(trained.tokenizer):
        check_template(findings, trained, saved.tokenizer)
        _check_older_template(findings, saved.tokenizer.chat_template, folder)
    check_stops(findings, trained, stop_tokens_for(trained.model.module, trained.data_stop_tokens), saved.stop_tokens)
    _check_decoding(findings, trained, folder)
    if not saved.adapter:
        check_modelfile(findings, trained, folder, ".", None)


def _check_decoding(findings: Findings, trained: Trained, folder: Path) -> None:
    """A user may well want other settings than the run had, so this is no failure."""
    config, found = ModelInfo(trained.model.module).generation_config, read_json(folder / "generation_config.json")
    own = config.to_dict() if config else found
    ignored = re.compile("_.*|.*_token_id|transformers_version|use_cache|output_.*").fullmatch
    if changed := [key for key, value in found.items() if value != own.get(key) and not ignored(key)]:
        findings.add("warning", "decoding", f"generation_config.json has another {some(changed)} than the run's model.")


def _check_older_template(findings: Findings, template: object, folder: Path) -> None:
    older = read_json(folder / "tokenizer_config.json").get("chat_template")
    if template and not older:
        findings.add("warning", "template", "tokenizer_config.json lacks it, and older readers look only there.")
    elif isinstance(older, str) and isinstance(template, str) and older != template:
        findings.add("FAILED", "template", "tokenizer_config.json has another than chat_template.jinja.")


def _check_whole(findings: Findings, trained: Trained, saved: SavedModel) -> Likeness:
    if getattr(saved.config, "quantization_config", None):
        return _check_packed(findings, trained, saved)
    own, weights = trained.model.named_weights(merge=bool(trained.model.adapter_configs)), saved.in_files().weights
    assert isinstance(weights, PretrainedWeights)
    computed = {name for name, _ in trained.model.module.named_buffers()} - weights.entries.keys()
    own = {name: value for name, value in own.items() if name not in computed}
    return judge_tensors(findings, "weights", own, weights.entries, {})


def _check_packed(findings: Findings, trained: Trained, saved: SavedModel) -> Likeness:
    """Only the library that has packed the weights can read them, so the model is loaded for this."""
    with ExitStack() as stack:
        found, packed = _unpacked(saved.load(0, stack).state_dict())
    own, _ = _unpacked(trained.model.named_weights(merge=bool(trained.model.adapter_configs)))
    if any(name in found and not found[name].dtype.is_floating_point for name in own if name.endswith("proj.weight")):
        findings.add("left out", "weights", "they are packed, so they are judged by their behaviour alone.")
        return "unknown"
    return judge_tensors(findings, "weights", own, found, dict.fromkeys(packed, _TORCHAO_BITS))


def _unpacked(weights: NamedWeights) -> tuple[NamedWeights, list[str]]:
    packed: dict[str, Any] = {name: own for name, own in weights.items() if type(own).__module__.startswith("torchao")}
    plain = {name: on_demand(own.dequantize, torch.float32, own.shape) for name, own in packed.items()}
    return weights | plain, list(packed)


def _check_adapter(findings: Findings, trained: Trained, saved: SavedModel) -> Likeness:
    if not (config := trained.model.adapter_configs.get("default")):
        raise RecipeError("it is an adapter, and the run trained a whole model")
    ours, theirs = (
        {key: set(own) if key == "target_parameters" and own else own for key, own in each.to_dict().items()}
        for each in (config, saved.adapter or config)
    )
    wrong = [key for key in ours if theirs.get(key) != ours[key] and not _BESIDE_AN_ADAPTER.fullmatch(key)]
    problems = [f"{key} is {theirs.get(key)}, and the run's is {ours[key]}" for key in wrong]
    findings.judge("adapter", some(problems) + "." if problems else None, "has the run's rank and alpha.")
    own: NamedWeights = {PREFIX + name: value for name, value in trained.model.adapter_weights().items()}
    found = index_safetensors(Path(saved.name, "adapter_model.safetensors"))
    weights = judge_tensors(findings, "weights", own, found, {})
    _check_base(findings, trained, saved)
    # peft puts the adapter on the base's full weights, and a quantized run trained it on rounded ones.
    # On a checkpoint of bitsandbytes, its kernels may round the activations.
    is_quantized = trained.recipe.provides(QUANTIZED) or (saved.method and not saved.is_kept_packed)
    return "rounded" if weights == "same" and is_quantized else weights


def _check_base(findings: Findings, trained: Trained, saved: SavedModel) -> None:
    own, found = trained.base, saved.base_identity
    if own and found and (own.commit, own.fingerprint) == (found.commit, found.fingerprint):
        return findings.add("ok", "base", f"{saved.base} is the run's.")
    # It may be a copy, or the base that the run wrote of a model with random weights, as it held them.
    source, theirs = trained.model.source.weights, saved.in_files().weights
    assert source is not None

    def is_alike(name: str, held: Tensor | StoredTensor) -> bool:
        value = theirs.read(name)
        return likeness(source.read(name), value) == "same" or likeness(held, value) == "same"

    weights = trained.model.named_weights().items()
    is_other = not all(name in theirs and is_alike(name, held) for name, held in weights if name in source)
    problem = f"{saved.base} has other weights than the model that the run was trained on." if is_other else None
    findings.judge("base", problem, f"{saved.base} has the weights of the run's.")
