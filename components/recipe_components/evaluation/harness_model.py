"""Our model as lm-evaluation-harness wants one. It makes the tokens and the texts that the harness's `hf` model does.

That model is not used, since it ties the weights anew, makes all logits at once, and asks the hub about the model.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import nn

from recipe_components.data.chat.template import ChatTemplate
from recipe_components.data.examples import BadRow
from recipe_components.evaluation.harness_likelihood import ContinuationScorer
from recipe_components.generation.choosing import Opened
from recipe_components.generation.decoding import Decoder, Request
from recipe_components.lm import GenerationSettings
from recipe_components.models.info import ModelInfo, position_limit
from recipe_components.progress import counted
from recipe_engine import RecipeError
from recipe_engine.rng import derive_seed

log = logging.getLogger(__name__)


class HarnessModel(TemplateLM):
    """Answers the harness's three kinds of request.

    Attributes:
        shortened: How many prompts have lost their start, to fit `max_length`.
        cut_off: How many replies have reached their limit. It is None if none was asked for.
    """

    def __init__(
        self, module: nn.Module, models: Opened, batch_size: int, max_length: int | None, seed: int, label: str
    ) -> None:
        super().__init__()
        self.module, self.models, self.tokenizer = module, models, models.tokenizer
        self.batch_size, self.seed, self.label = batch_size, seed, label
        if max_length and (positions := position_limit(module)) and max_length > positions:
            raise RecipeError(f"--max-length is {max_length:,}, and the model has {positions:,} positions. Lower it.")
        otherwise = {"default": models.prompting.context} if models.prompting.context else {}
        self.max_length = max_length or resolve_max_length(ModelInfo(module).config, self.tokenizer, **otherwise)
        self.shortened = 0
        self.cut_off: int | None = None
        self.drops_system = False

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        """It only names a cache of prompts, which is not used."""
        return ""

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **unused: Any) -> list[int]:
        if add_special_tokens is None:  # A chat template may have written the first token already.
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        try:
            return self._rendered(chat_history, add_generation_prompt)
        except BadRow as error:
            if chat_history[0]["role"] != "system":
                raise RecipeError(f"--tasks: {error} Try --plain.") from error
        text = self.apply_chat_template(chat_history[1:], add_generation_prompt)
        if not self.drops_system:
            self.drops_system = True
            log.warning("The chat template takes no system message, so --system and a task's description are left out.")
        return text

    def _rendered(self, messages: list[dict[str, str]], is_for_reply: bool) -> str:
        if is_for_reply:
            return self._template.prompt(messages)
        # The task has written the first words of the reply.
        variables = {**self._template.variables, "continue_final_message": True}
        return self._template.with_variables(variables).render(messages)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.models.prompting.variables)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **unused: Any) -> list[tuple[float, bool]]:
        windows = []
        for _, context, continuation in requests:
            if len(continuation) > self.max_length:
                sizes = f"{len(continuation):,} tokens, and the model takes {self.max_length:,}"
                raise RecipeError(f"--tasks: an answer has {sizes}. Raise --max-length.")
            # The last token is only predicted, so it needs no position.
            tokens = [*(context or [self.prefix_token_id]), *continuation]
            self.shortened += len(tokens) > self.max_length + 1
            windows.append((tuple(tokens[-self.max_length - 1 :]), len(continuation)))
        scorer = ContinuationScorer(self.module, self.models.mesh, len(self.tokenizer), self.batch_size)
        scores = dict(counted(scorer.scores(windows), len(windows), self.label))
        return [scores[number] for number in range(len(windows))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        owners, windows = [], []
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(number)
                windows.append((None, *make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        for number, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[number] += logprob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        self.cut_off = self.cut_off or 0
        texts = dict(counted(self._replies(requests), len(requests), self.label))
        return [texts[number] for number in range(len(requests))]

    def _replies(self, requests: Sequence[Any]) -> Iterator[tuple[int, str]]:
        alike: dict[tuple[Any, ...], list[tuple[int, int]]] = defaultdict(list)
        repeats: dict[tuple[str, int], int] = defaultdict(int)
        for number, request in enumerate(requests):
            asked = normalize_gen_kwargs(request.args[1])
            temperature = asked.get("temperature", 1.0) if asked["do_sample"] else 0.0
            repeats[example := (request.task_name, request.doc_id)] += 1
            seed = derive_seed(self.seed, example, repeats[example])
            alike[tuple(filter(None, asked["until"])), asked["max_gen_toks"], temperature].append((number, seed))
        for (until, most, temperature), members in alike.items():
            if (room := self.max_length - most) < 1:
                sizes = f"{most:,} tokens, and the model takes {self.max_length:,} with its prompt"
                raise RecipeError(f"--tasks: a reply may have {sizes}. Lower --max-new-tokens.")
            prompts = (self._prompt(requests[number].args[0], room, seed) for number, seed in members)
            for place, reply in self._decoder(until, most, temperature).replies(prompts, is_plain=True):
                self.cut_off = (self.cut_off or 0) + reply.is_cut
                text = reply.text.removeprefix(" ") if self._drops_first_space else reply.text
                yield members[place][0], postprocess_generated_text(text, list(until), None)

    def _prompt(self, text: str, room: int, seed: int) -> Request:
        # Unlike `tok_encode`, the harness looks only for a true first token before it generates.
        has_first = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        tokens = self.tok_encode(text, not has_first) or [self.prefix_token_id]
        self.shortened += len(tokens) > room
        return Request({"input_ids": torch.tensor([tokens[-room:]])}, seed)

    def _decoder(self, until: Sequence[str], most: int, temperature: float) -> Decoder:
        # Control tokens are not in a reply's text, so one that is to end it must do so as a token.
        control = {
            token.content: number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        stops = [*self.models.stop_tokens, *(control[text] for text in until if text in control)]
        strings = [text for text in until if not (self._drops_first_space and text.startswith(" "))]
        settings = GenerationSettings(most, temperature, stops, self.batch_size, self.max_length)
        return Decoder(self.module, self.tokenizer, self.models.mesh, settings, strings)

    @cached_property
    def _drops_first_space(self) -> bool:
        """The harness decodes a reply without its prompt, and SentencePiece then leaves out the space between them."""
        first, both = (self.tok_encode(text, False) for text in ("a", "a a"))
        return not self.tokenizer.decode(both[len(first) :]).startswith(" ")
