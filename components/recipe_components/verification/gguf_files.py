"""Verifies a folder with a GGUF file."""

import math
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gguf import TokenType
from torch import Tensor, nn

from recipe_components.export.gguf.contents import (
    ADAPTER_FILE,
    BASE_FILE,
    MODEL_FILE,
    Contents,
    adapter_contents,
    model_contents,
)
from recipe_components.export.gguf.families import Metadata
from recipe_components.export.gguf.reading import GGUFFile, WeightsInGGUF
from recipe_components.export.gguf.tensors import HEAD
from recipe_components.export.trained import Trained
from recipe_components.generation.streaming import streamed
from recipe_components.models.info import text_config
from recipe_components.models.on_meta import built_on_meta
from recipe_components.models.weights import OnMeta, Weights
from recipe_components.verification import llama_cpp
from recipe_components.verification.findings import Findings
from recipe_components.verification.reference import Reference
from recipe_components.verification.scores import Scores, judge_scores, score
from recipe_components.verification.tensors import Likeness, judge_tensors
from recipe_components.verification.wording import check_modelfile, check_stops
from recipe_engine import Mesh, RecipeError, TrainingError
from recipe_engine.errors import first_line, some

_VOCABULARY = tuple(f"tokenizer.ggml.{key}" for key in ("model", "tokens", "merges", "add_bos_token"))
_PRE, _TYPES = "tokenizer.ggml.pre", "tokenizer.ggml.token_type"
# llama.cpp can work these out, so its own converter leaves some of them out.
_OPTIONAL = re.compile(r"(vocab_size|(key|value)_length|dimension_count|window_pattern|attn_factor|freq_base_swa)$")
# In nats for each token. llama.cpp rounds activations too: to 16 bits, and beside quantized weights to 8.
_FLOAT_TOLERANCE, _QUANTIZED_TOLERANCE = 0.1, 0.5


@dataclass
class _Checked:
    """What the files have shown.

    Attributes:
        read_back: Loads a whole model's file in torch.
    """

    likeness: Likeness
    is_quantized: bool = False
    read_back: Callable[[ExitStack], nn.Module] | None = None


def verify_gguf(findings: Findings, reference: Reference, paths: list[Path]) -> None:
    try:
        model, adapter = _chosen(findings, paths)
        checked = _check_files(findings, reference, model, adapter)
    except (ValueError, IndexError, KeyError, TrainingError) as error:
        return findings.add("FAILED", "loading", f"it is not a whole GGUF file: {first_line(error)}.")
    path, adapter_path = model.path if model else None, adapter.path if adapter else None
    names = (f"./{path.name if path else BASE_FILE}", f"./{adapter_path.name}" if adapter_path else None)
    check_modelfile(findings, reference.trained, paths[0].parent, *names)
    if path is None:
        return findings.add("left out", "behaviour", f"there is no {BASE_FILE} to put the adapter on.")
    if checked.likeness == "other":
        return findings.add("left out", "behaviour", "the weights are not the run's.")
    _check_tokens(findings, reference, path)
    expected = own = reference.release()
    if checked.read_back:
        with ExitStack() as stack:
            expected = score(checked.read_back(stack), reference.samples, reference.mesh)
        judge_scores(findings, expected, own, checked.likeness, reference.base_scores)
    if not (answer := _ask_server(findings, reference, path, adapter_path)):
        return
    (found, places), tolerance = answer, _QUANTIZED_TOLERANCE if checked.is_quantized else _FLOAT_TOLERANCE
    if checked.is_quantized and not checked.read_back:  # Only what the rounding has cost can be told.
        return judge_scores(findings, found, own.at(places), checked.likeness, partial(reference.base_scores, places))
    text, is_near = found.against(own.at(places)), found.distance(expected.at(places)) <= tolerance
    findings.judge("llama.cpp", None if is_near else f"{text} That is more than rounding.", text)


def _chosen(findings: Findings, paths: list[Path]) -> tuple[GGUFFile | None, GGUFFile | None]:
    """Open one whole model and one adapter, at most. Those with the names that an export gives come first."""
    by_kind: dict[bool, GGUFFile] = {}
    for path in sorted(paths, key=lambda path: path.name not in (MODEL_FILE, ADAPTER_FILE, BASE_FILE)):
        file = GGUFFile(path)
        if by_kind.setdefault(file.metadata.get("general.type") == "adapter", file) is not file:
            findings.add("left out", "files", f"{path.name} is a further file. Name it to verify it.")
    return by_kind.get(False), by_kind.get(True)


def _check_files(findings: Findings, reference: Reference, file: GGUFFile | None, adapter: GGUFFile | None) -> _Checked:
    trained = reference.trained
    bits = {name: own for name, own in file.bits.items() if own < 16} if file else {}
    if adapter and not trained.model.adapter_configs:
        findings.add("FAILED", "weights", "it is an adapter, and the run trained a whole model.")
        return _Checked("other")
    try:
        contents = model_contents(trained, merge=bool(trained.model.adapter_configs) and not adapter)
        own = adapter_contents(trained, contents) if adapter else None
    except RecipeError:
        findings.add("left out", "weights", "only llama.cpp's converter knows how this model lies in a GGUF file.")
        return _Checked("unknown", bool(bits))
    likeness: Likeness = "same"
    if adapter and own:
        _check_settings(findings, "adapter", own.metadata, adapter.metadata)
        likeness = judge_tensors(findings, "weights", own.tensors, adapter.tensors, {})
    if file is None:
        return _Checked(likeness)
    _check_metadata(findings, trained, contents, file.metadata)
    of_whole = judge_tensors(findings, "base" if adapter else "weights", contents.tensors, file.tensors, bits)
    if adapter or of_whole == "other":
        return _Checked(likeness if of_whole == "same" or likeness == "other" else of_whole, bool(bits))
    config = deepcopy(text_config(trained.model.module))
    config.tie_word_embeddings = HEAD not in contents.parts
    read_back = partial(_read_back, config, WeightsInGGUF(file, contents.parts), reference.mesh, reference.fits)
    return _Checked(of_whole, bool(bits), read_back)


def _check_settings(findings: Findings, subject: str, own: Metadata, found: Metadata) -> None:
    def is_alike(key: str) -> bool:
        are_numbers = isinstance(own[key], float) and isinstance(found.get(key), float)
        return math.isclose(own[key], found[key], rel_tol=1e-6) if are_numbers else own[key] == found.get(key)

    problems = [f"{key} is {found.get(key)}, and the run's is {own[key]}" for key in own if not is_alike(key)]
    findings.judge(subject, some(problems) + "." if problems else None, "is the run's.")


def _check_metadata(findings: Findings, trained: Trained, contents: Contents, found: Metadata) -> None:
    own = contents.metadata
    settings = (key for key in own if not key.startswith(("tokenizer.", "general.name")))
    kept = [key for key in settings if key in found or not _OPTIONAL.search(key)]
    _check_settings(findings, "config", {key: own[key] for key in kept}, found)
    wrong = [key for key in _VOCABULARY if own.get(key) != found.get(key)]
    kinds = zip(own[_TYPES], found.get(_TYPES, ()), strict=False)
    wrong += [_TYPES] if (TokenType.CONTROL, TokenType.NORMAL) in kinds or _TYPES not in found else []
    findings.judge("tokens", f"{some(wrong)} differ from the run's." if wrong else None, "has the run's vocabulary.")
    if (theirs := found.get(_PRE)) != own.get(_PRE):  # Some of these names mean the same, or nearly so.
        findings.add("warning", "tokens", f"it splits a text as {theirs} does, and the run as {own.get(_PRE)}.")
    if not trained.prompting.is_plain(trained.tokenizer):
        is_lost = found.get("tokenizer.chat_template") != own.get("tokenizer.chat_template")
        findings.judge("template", "it lacks the run's chat template." if is_lost else None, "is the run's.")
    needed, stops = (
        [keys[key] for name in ("eos", "eot", "eom") if (key := f"tokenizer.ggml.{name}_token_id") in keys]
        for keys in (own, found)
    )
    check_stops(findings, trained, needed, stops)


def _read_back(config: Any, weights: Weights, mesh: Mesh, fits: bool, stack: ExitStack) -> nn.Module:
    from transformers import AutoModelForCausalLM

    module = built_on_meta(partial(AutoModelForCausalLM.from_config, config, dtype=mesh.dtype))
    model = OnMeta(module, weights, mesh.device)
    if not fits:
        return streamed(model, None, mesh, stack)
    model.load(model.module)
    return model.module.to(mesh.device).eval()


def _check_tokens(findings: Findings, reference: Reference, path: Path) -> None:
    if not shutil.which("llama-tokenize"):
        return
    tokenizer = reference.trained.tokenizer
    try:
        for text in reference.texts[:4]:
            if llama_cpp.tokenize(path, text) != tokenizer.encode(text, add_special_tokens=False):
                # The file is as good as the format allows, so this is no damage.
                return findings.add("warning", "llama.cpp", f"cuts a prompt into other tokens: {text[:60]!r}.")
    except llama_cpp.LlamaError as error:
        return findings.add("FAILED", "llama.cpp", str(error))
    findings.add("ok", "llama.cpp", "cuts the prompts into the run's tokens.")


def _ask_server(
    findings: Findings, reference: Reference, path: Path, adapter: Path | None
) -> tuple[Scores, Tensor] | None:
    if not shutil.which("llama-server"):
        findings.add("left out", "llama.cpp", "llama-server is not installed, so the file was not run in it.")
    elif path.stat().st_size > reference.room:
        findings.add("left out", "llama.cpp", "the file is too large to run in it. Verify it with more --memory.")
    elif any(sample.positions is None or len(sample.inputs) > 1 for sample in reference.samples):
        findings.add("left out", "llama.cpp", "it is asked only to continue a text.")
    else:
        try:
            found, places = llama_cpp.score(path, adapter, reference.samples, reference.models.tokenizer)
        except llama_cpp.LlamaError as error:
            findings.add("FAILED", "llama.cpp", str(error))
            return None
        if len(places):
            return found, places
        findings.add("left out", "llama.cpp", "it gives no probabilities for the tokens of these examples.")
    return None
