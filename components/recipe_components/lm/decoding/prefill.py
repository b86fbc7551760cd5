"""Runs new prompts through the model, with little padding and with each shared prefix computed once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from recipe_components.lm.decoding.calling import CachedModel
from recipe_components.lm.decoding.kv_cache import Past
from recipe_components.lm.decoding.rows import Row
from recipe_components.models.passes import Passes
from recipe_engine.rng import Generators

Tokens = tuple[int, ...]


class Costs(NamedTuple):
    """All in tokens.

    Attributes:
        call: What one more call of the model is taken to cost.
        most_per_call: Bounds the activations. A single prompt may be longer.
        most_per_round: Bounds the calls that are under way together, for which a swapped block is read once.
        least_shared: A shorter prefix is computed again for each row.
    """

    call: int
    most_per_call: int
    most_per_round: int
    least_shared: int = 8


_ON_CPU, _ELSEWHERE = Costs(24, 1024, 4096), Costs(512, 8192, 32768)


class _Call(NamedTuple):
    prefix: Tokens
    rows: list[Row]

    @property
    def size(self) -> int:
        return len(self.rows) * (len(self.rows[0].prompt) - len(self.prefix))

    @property
    def padding(self) -> int:
        return sum(len(self.rows[0].prompt) - len(row.prompt) for row in self.rows)


class Prefill:
    """Computes all but the last token of each prompt, which goes in with the next step of decoding."""

    def __init__(self, model: CachedModel, shares_prefixes: bool, costs: Costs | None = None) -> None:
        self.model, self.shares_prefixes = model, shares_prefixes
        self.costs = costs or (_ON_CPU if model.mesh.device.type == "cpu" else _ELSEWHERE)
        # Padding goes after a prompt, where attention never sees it. A recurrent state would take it in.
        self.may_pad = not model.new_cache().is_recurrent
        self.prefixes: dict[Tokens, Past] = {(): Past()}

    def rounds(self, rows: Sequence[Row], upcoming: Sequence[Row]) -> Iterator[dict[Row, Past]]:
        """Yield the past of each row, some at a time. Prefixes are kept for as long as an upcoming row has them."""
        if self.shares_prefixes:
            wanted, later = ([_context(row) for row in own if not row.media] for own in (rows, upcoming))
            used = {(), *map(self._longest_prefix, wanted + later)}
            self.prefixes = {prefix: past for prefix, past in self.prefixes.items() if prefix in used}
            self._compute_prefixes(wanted + later, set(wanted))
        calls: list[_Call] = []
        for call in self._calls(rows):
            if calls and sum(own.size for own in (*calls, call)) > self.costs.most_per_round:
                yield self._together(calls)
                calls = []
            calls.append(call)
        yield self._together(calls)

    def _longest_prefix(self, tokens: Tokens) -> Tokens:
        return max((prefix for prefix in self.prefixes if tokens[: len(prefix)] == prefix), key=len)

    def _compute_prefixes(self, contexts: list[Tokens], wanted: set[Tokens]) -> None:
        """Go down the tree of the prompts, and compute each fork that a wanted one passes and that repays its call."""
        level = [contexts]
        while level := [own for own in level if len(own) > 1 and not wanted.isdisjoint(own)]:
            forks, branches = {}, defaultdict(list)
            for own in level:
                common = _common_prefix(own)
                gain = len(common) - len(known := self._longest_prefix(common))
                if gain >= self.costs.least_shared and gain * (len(own) - 1) >= self.costs.call:
                    forks[common] = partial(self._continued, known, [common], {})
                for tokens in (tokens for tokens in own if tokens != common):
                    branches[tokens[: len(common) + 1]].append(tokens)
            pasts = self._in_turns(list(forks.values()))
            self.prefixes |= {prefix: past for prefix, (past,) in zip(forks, pasts, strict=True)}
            level = list(branches.values())

    def _calls(self, rows: Sequence[Row]) -> Iterator[_Call]:
        yield from (_Call((), [row]) for row in rows if row.media)
        by_prefix = defaultdict(list)
        for row in (row for row in rows if not row.media):
            by_prefix[self._longest_prefix(_context(row))].append(row)
        for prefix, own in by_prefix.items():
            call = _Call(prefix, [])
            for row in sorted(own, key=lambda row: -len(row.prompt)):
                longer = _Call(prefix, [*call.rows, row])
                # A call ends once its padding would cost more than another call.
                is_wasteful = longer.padding > (self.costs.call if self.may_pad else 0)
                if call.rows and (is_wasteful or longer.size > self.costs.most_per_call):
                    yield call
                    longer = _Call(prefix, [row])
                call = longer
            yield call

    def _together(self, calls: Sequence[_Call]) -> dict[Row, Past]:
        works = [partial(self._continued, prefix, list(map(_context, rows)), rows[0].media) for prefix, rows in calls]
        results = zip(calls, self._in_turns(works), strict=True)
        return {row: past for call, pasts in results for row, past in zip(call.rows, pasts, strict=True)}

    def _in_turns(self, works: Sequence[partial[list[Past]]]) -> list[list[Past]]:
        """Under swap, all the calls go through a block while it is there."""
        with self.model.without_head(), Passes(Generators(self.model.mesh.device), [None] * len(works)) as passes:
            return passes.run(works)

    def _continued(self, prefix: Tokens, contexts: Sequence[Tokens], media: dict[str, Any]) -> list[Past]:
        """Return the past of each context. All begin with the prefix, and the first is the longest."""
        past, end = self.prefixes[prefix], len(contexts[0])
        if end == len(prefix):
            return [past] * len(contexts)
        cache = self.model.new_cache()
        cache.add([past] * len(contexts))
        # Any token that is text will do as padding.
        tokens = torch.tensor([own[len(prefix) :] + contexts[0][len(own) :] for own in contexts])
        self.model(cache, tokens, torch.arange(len(prefix), end).repeat(len(contexts), 1), media)
        return [cache.past_of(row, end - len(own)) for row, own in enumerate(contexts)]


def _common_prefix(contexts: Sequence[Tokens]) -> Tokens:
    pairs = zip(min(contexts), max(contexts), strict=False)
    return tuple(token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _context(row: Row) -> Tokens:
    return tuple(row.prompt[:-1])
