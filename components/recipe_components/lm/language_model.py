"""Token log-probabilities, hidden states and generation, on which objectives and commands are written."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe_components.building import BuiltModel
from recipe_components.lm.arranging import Arranger
from recipe_components.lm.batches import TokenBatch, check_length, check_tokens, lengths_of
from recipe_components.lm.chunked_loss import losses_from_logits, working_bytes
from recipe_components.lm.generation import Completion, GenerationSettings, Prompt, generate
from recipe_components.lm.head import HEAD_REQUEST, HeadRequest, PerToken, intercept_head
from recipe_components.lm.layout import Arranged
from recipe_components.lm.mirrors import with_mirrors
from recipe_components.lm.mixers import find_mixers
from recipe_components.lm.noise import add_noise
from recipe_components.lm.probe import Probe
from recipe_components.lm.targets import Targets, TokenLosses
from recipe_components.models.info import ModelInfo, head_of, position_limit, text_config
from recipe_components.models.parts import parts_of
from recipe_engine import Mesh, Purpose, RecipeError
from recipe_engine.mesh import moved_to

_by_module: WeakValueDictionary[int, "LanguageModel"] = WeakValueDictionary()


class Reading(NamedTuple):
    """Tells how to read the model's output. It goes to the device with the inputs.

    Attributes:
        is_narrowed: The model was asked for the logits of `request.sources` alone.
        order: Sorts the results by example, after which `counts` cuts them into examples.
        temperature: What the logits are still to be divided by.
    """

    request: HeadRequest
    is_narrowed: bool
    order: Tensor | None = None
    counts: Sequence[int] = ()
    temperature: float = 1.0

    def cut(self, values: Tensor) -> list[Tensor]:
        return list(values[self.order].split(list(self.counts)))


class LanguageModel:
    """Runs a causal language model on batches of examples that never see each other.

    A batch has `input_ids` and `labels` of one shape, unshifted, with -100 at each token that is no label. If it has
    `example_lengths`, its one row is several examples end to end. If it has `highest_token`, every token is a label
    and none is higher, so its values need not be read. Any key of your own goes to the model.

    An objective leaves the call of the trained model to the executor: its `prepare` returns a `request_...`, and its
    `loss` takes the result with `by_example`. With several ranks, all must make this object at the same point.

    Args:
        mesh: By default, that of the model's run.
        attention_per_example: As for `NextToken`, and so are the next two.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh | None = None,
        attention_per_example: bool = True,
        share_prefixes: bool = True,
        chunked_logits: bool = True,
    ) -> None:
        self.model, self.built = model, BuiltModel.of(model)
        self.mesh = mesh or self.built.mesh
        self.arguments = inspect.signature(model.forward).parameters
        self.fixed_arguments = self._fixed_arguments()
        probe = Probe(self.built, self.mesh, self.fixed_arguments) if ModelInfo(model).get_input_embeddings else None
        self.logit_transform = probe.logit_transform if chunked_logits and probe and probe.finds_head_plain() else None
        self.probe, self.head = probe, probe.head if probe else None
        per_example = attention_per_example and not self.built.source.options.get("attn_implementation")
        probe, is_noised = probe if self._may_pack() else None, add_noise(self.built)
        self.arranger = Arranger(model, self.mesh, probe, per_example, share_prefixes, is_noised)
        if self.logit_transform:
            intercept_head(model)
        _by_module.setdefault(id(model), self)

    @classmethod
    def of(cls, model: nn.Module, mesh: Mesh) -> "LanguageModel":
        """Return the one that the objective has made of a model, or a new one that leaves its training as it is."""
        may_change = BuiltModel.of(model).purpose is not Purpose.TRAIN
        return _by_module.get(id(model)) or cls(model, mesh, may_change, may_change, may_change)

    def require_causal(self, path: str = "model") -> None:
        """Refuse a transformers model whose tokens see later ones. All ranks must ask."""
        config = text_config(self.model)
        # With images, a prompt may see all of itself, and the model is told where it ends only in a real batch.
        if self.probe and hasattr(config, "model_type") and not parts_of(self.model) and self.probe.looks_ahead():
            switches = {"is_decoder": True, "causal": True, "use_bidirectional_attention": False}
            key = next((key for key, value in switches.items() if vars(config).get(key) is (not value)), None)
            place = f"{path}.config" if config is self.model.config else f"{path}.config.text_config"
            remedy = f"Set {place}.{key}: {str(switches[key]).lower()}." if key else "Name a causal language model."
            problem = "lets each token see the later ones, so it would be shown what it is to predict"
            raise RecipeError(f"{path}: this {type(self.model).__name__} {problem}. {remedy}")

    def _may_pack(self) -> bool:
        if find_mixers(self.model):  # A model of state-space layers alone ignores the positions that it is given.
            return "position_ids" in self.arguments or "kwargs" in self.arguments
        # Fake tensors show no leak between examples, but a convolution along the sequence has one.
        has_convolution = any(isinstance(own, nn.Conv1d) for own in self.model.modules())
        return "position_ids" in self.arguments and not (self.built.purpose is Purpose.MEASURE and has_convolution)

    def _fixed_arguments(self) -> dict[str, Any]:
        # With its KV cache on, a transformers model lets packed examples see each other.
        takes_any = "kwargs" in self.arguments and hasattr(text_config(self.model), "use_cache")
        fixed = {"use_cache": False} if takes_any or "use_cache" in self.arguments else {}
        if getattr(ModelInfo(self.model).config, "output_router_logits", False):
            fixed["output_router_logits"] = False
        return fixed

    def token_logprobs(self, batch: TokenBatch, temperature: float = 1.0) -> list[Tensor]:
        """Return the log-probability of each label token, by example. They are differentiable."""
        return self._run(*self.request_logprobs(batch, temperature))

    def hidden_states(self, batch: TokenBatch) -> list[Tensor]:
        """Return what the head would get at each token, by example. They are differentiable."""
        return self._run(*self.request_hidden_states(batch))

    def predictors(self, batch: TokenBatch) -> Tensor:
        """Return a plain head's input, or else the logits, for each label token, one example after another."""
        arranged = self.arrange(batch)
        inputs, reading = self.request_loss(arranged, Targets(arranged.targets))
        inputs |= {HEAD_REQUEST: HeadRequest(arranged.sources)} if self.logit_transform else {}
        inputs, reading, owners = moved_to((inputs, reading, arranged.owners), self.mesh.device)
        with self.mesh.autocast():
            output = self.model(**inputs)
        values = output.states if isinstance(output, PerToken) else _logits_in(output, reading)
        return values[owners.argsort(stable=True)]

    def generate(self, prompts: Sequence[Prompt], settings: GenerationSettings | None = None) -> list[Completion]:
        """Continue each prompt's tokens, in batches and with a KV cache."""
        self._require_whole_rows("generate")
        return generate(self.model, self.mesh, prompts, settings or GenerationSettings())

    def _run(self, inputs: dict[str, Any], reading: Reading) -> list[Tensor]:
        self._require_whole_rows("be called directly")
        inputs, reading = moved_to((inputs, reading), self.mesh.device)
        with self.mesh.autocast():
            return self.by_example(self.model(**inputs), reading)

    def _require_whole_rows(self, wish: str) -> None:
        if self.built.stages or self.mesh.size("cp") > 1:
            axis = "pp_size" if self.built.stages else "cp_size"
            raise RecipeError(f"Under distributed.{axis}, a rank's model cannot {wish}. Use dp_shard_size.")

    def request_logprobs(self, batch: TokenBatch, temperature: float = 1.0) -> tuple[dict[str, Any], Reading]:
        """Return the model's arguments for `token_logprobs`, and how to read its output."""
        arranged = self.arrange(batch)
        inputs, reading = self.request_loss(
            arranged, Targets(arranged.targets), is_summed=False, temperature=temperature
        )
        return inputs, _by_owner(reading, arranged, batch)

    def request_hidden_states(self, batch: TokenBatch) -> tuple[dict[str, Any], Reading]:
        """Return the model's arguments for `hidden_states`, and how to read its output."""
        if head_of(self.model) is None:
            raise RecipeError(f"{type(self.model).__name__} names no head. Give it a get_output_embeddings method.")
        intercept_head(self.model)
        arranged = self.arrange_every_token(batch)
        request = HeadRequest(arranged.sources)
        inputs = self._arguments(arranged) | {HEAD_REQUEST: request}
        return inputs, _by_owner(Reading(request, False), arranged, batch)

    def by_example(self, output: Any, reading: Reading) -> list[Tensor]:
        """Return what was requested, for each example in the batch's order."""
        if (targets := reading.request.targets) is None:
            return self.states_by_example(output, reading)
        if isinstance(output, PerToken) and output.logprobs is not None:
            return reading.cut(output.logprobs)
        return reading.cut(-F.cross_entropy(_logits_in(output, reading), targets.tokens, reduction="none"))

    def states_by_example(self, output: Any, reading: Reading) -> list[Tensor]:
        """Return the hidden states of a request. Those of `request_logprobs` are the ones that predict its tokens."""
        if not isinstance(output, PerToken):
            problem = f"The head of this {type(self.model).__name__} is not called as a plain linear layer"
            raise RecipeError(f"{problem}, so its input was not kept. Take any adapter or hook off it.")
        return reading.cut(output.states)

    def arrange(self, batch: TokenBatch, keeps_tokens: bool = False) -> Arranged:
        """Lay a batch out for the model. With `keeps_tokens`, each token of each example stands in it once."""
        self._check_tokens(batch)
        return self._checked(self.arranger.arranged(batch, keeps_tokens), batch)

    def arrange_every_token(self, batch: TokenBatch) -> Arranged:
        """Lay a batch out so that `sources` has the position of each token of each example."""
        if "labels" in batch:
            self._check_tokens(batch)
        return self._checked(self.arranger.every_token(batch), batch)

    def _check_tokens(self, batch: TokenBatch) -> None:
        head_size = self.head.out_features if self.head else None
        check_tokens(batch, getattr(text_config(self.model), "vocab_size", None) or head_size)

    def _checked(self, arranged: Arranged, batch: TokenBatch) -> Arranged:
        check_length(arranged.inputs, max(lengths_of(batch)), position_limit(self.model))
        return arranged

    def _arguments(self, arranged: Arranged) -> dict[str, Any]:
        inputs = arranged.inputs | self.fixed_arguments
        if {"lengths", "attention_mask"} <= self.arguments.keys():
            # With no mask, XLM would blank as many last positions as the row has padding tokens anywhere.
            inputs = {"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs
        # With our attention, transformers makes no mask and so asks nothing.
        is_asked = "example_layout" not in inputs and hasattr(text_config(self.model), "model_type")
        return with_mirrors(inputs, self.built) if is_asked else inputs

    def request_loss(
        self, arranged: Arranged, targets: Targets, is_summed: bool = True, temperature: float = 1.0
    ) -> tuple[dict[str, Any], Reading]:
        """Return the model's arguments for a sum of cross-entropies, for which no logit is computed twice."""
        transform = self.logit_transform and self.logit_transform.at_temperature(temperature)
        request = HeadRequest(arranged.sources, targets, transform, is_summed)
        inputs = self._arguments(arranged)
        if self.logit_transform:
            return inputs | {HEAD_REQUEST: request}, Reading(request, False)
        is_narrowed = "logits_to_keep" in self.arguments and len(inputs["input_ids"]) == 1
        reading = Reading(request, is_narrowed, temperature=temperature)
        return inputs | ({"logits_to_keep": arranged.sources} if is_narrowed else {}), reading

    def token_losses(self, output: Any, reading: Reading) -> TokenLosses:
        """Return the result of `request_loss`."""
        assert reading.request.targets
        if isinstance(output, TokenLosses):
            return output
        return losses_from_logits(_logits_in(output, reading), reading.request.targets)

    def working_bytes(self, tokens: int | None) -> int:
        """Return the memory that the tiled head needs besides what autograd sees, for at most this many tokens."""
        return working_bytes(self.head, tokens, self.mesh.device) if self.head and self.logit_transform else 0


def _by_owner(reading: Reading, arranged: Arranged, batch: TokenBatch) -> Reading:
    counts = torch.bincount(arranged.owners, minlength=len(lengths_of(batch))).tolist()
    return reading._replace(order=arranged.owners.argsort(stable=True), counts=counts)


def _logits_in(output: Any, reading: Reading) -> Tensor:
    logits, sources = getattr(output, "logits", output).flatten(0, 1), reading.request.sources
    own = (logits if reading.is_narrowed and len(logits) == len(sources) else logits.index_select(0, sources)).float()
    return own if reading.temperature == 1 else own / reading.temperature
