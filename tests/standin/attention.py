"""CUDA's fused attention operators as the textbook has them, with the real ones' limits on what they take."""

import itertools
import math

import torch

on_host, on_device = torch.ops.standin.on_host, torch.ops.standin.on_device
FROM_TOP_LEFT, FROM_BOTTOM_RIGHT = 1, 2


class _Attention:
    """Takes tensors of (batch, tokens, heads, width). A query sees `left` keys before its own and `right` after."""

    def __init__(self, query, key, value, boundaries, longest, scale, left, right, corner=FROM_BOTTOM_RIGHT):
        _require(query.dtype == key.dtype == value.dtype, "query, key and value of one type")
        _require(all(part.is_cuda and part.stride(-1) == 1 for part in (query, key, value)), "dense rows on the GPU")
        self.dtype, self.groups = query.dtype, query.shape[2] // key.shape[2]
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        self.query, self.key, self.value = (_plain(part) for part in (query, key, value))
        self.key, self.value = (part.repeat_interleave(self.groups, 1) for part in (self.key, self.value))
        edges = [[0, query.shape[1]], [0, key.shape[1]]]
        if boundaries[0] is not None:
            _require(all(own.is_cuda and own.dtype is torch.int32 for own in boundaries), "int32 boundaries on the GPU")
            _require(len(query) == 1, "a batch of one, with boundaries")
            edges = [on_host(own).tolist() for own in boundaries]
            _require(
                all(max(torch.tensor(own).diff()) <= most for own, most in zip(edges, longest, strict=True)),
                "true maxima",
            )
        self.spans = [[slice(*pair) for pair in itertools.pairwise(own)] for own in edges]
        self.seen = torch.zeros(query.shape[1], key.shape[1], dtype=torch.bool)
        for rows, columns in zip(*self.spans, strict=True):
            height, width = self.seen[rows, columns].shape
            own = torch.arange(height)[:, None] + (width - height if corner == FROM_BOTTOM_RIGHT else 0)
            self.seen[rows, columns] = (own - left <= torch.arange(width)) & (torch.arange(width) <= own + right)

    def scores(self):
        return (self.query @ self.key.mT * self.scale).masked_fill(~self.seen, -math.inf)

    def forward(self):
        scores = self.scores()
        weights = scores.softmax(-1).masked_fill(~self.seen, 0)
        return self._result(weights @ self.value), scores.logsumexp(-1)

    def backward(self, gradient, output, logsumexp):
        """Like the real kernels, it trusts the output and the log-sum-exp that it is given."""
        gradient = _plain(gradient)
        weights = (self.scores() - logsumexp[..., None]).exp().masked_fill(~self.seen, 0)
        of_scores = (
            weights * (gradient @ self.value.mT - (gradient * _plain(output)).sum(-1, keepdim=True)) * self.scale
        )
        shared = (
            own.unflatten(1, (-1, self.groups)).sum(2) for own in (of_scores.mT @ self.query, weights.mT @ gradient)
        )
        return tuple(self._result(own) for own in (of_scores @ self.key, *shared))

    def _result(self, tensor):
        return on_device(tensor.transpose(1, 2).to(self.dtype).contiguous()).clone()


def _plain(tensor):
    return on_host(tensor.detach()).float().transpose(1, 2)


def _require(condition, what):
    if not condition:
        raise RuntimeError(f"This attention kernel needs {what}.")


def _flash(
    parts, boundaries, longest, dropout, is_causal, scale=None, window_size_left=None, window_size_right=None, **others
):
    _require(not dropout and all(own is None for own in others.values()), "no dropout or paging, on a stand-in")
    _require(parts[0].dtype in (torch.float16, torch.bfloat16), "fp16 or bf16")
    width = parts[0].shape[-1]
    _require(width % 8 == 0 and width == parts[2].shape[-1] <= 256, "one width, a multiple of 8 up to 256")
    left, right = (math.inf if own is None or own < 0 else own for own in (window_size_left, window_size_right))
    parts = parts if boundaries[0] is None else [part[None] for part in parts]
    return _Attention(*parts, boundaries, longest, scale, left, 0 if is_causal else right)


def flash_forward(query, key, value, in_query, in_key, max_q, max_k, dropout, is_causal, debug, **options):
    attention = _flash((query, key, value), (in_query, in_key), (max_q, max_k), dropout, is_causal, **options)
    output, logsumexp = attention.forward()
    if in_query is not None:
        output, logsumexp = output[0], logsumexp[0]
    state = torch.zeros(2, dtype=torch.uint64, device=query.device)
    return output, on_device(logsumexp), state, state.new_zeros(()), query.new_empty(0)


def flash_backward(
    gradient,
    query,
    key,
    value,
    output,
    logsumexp,
    in_query,
    in_key,
    max_q,
    max_k,
    dropout,
    is_causal,
    state,
    unused,
    **options,
):
    attention = _flash((query, key, value), (in_query, in_key), (max_q, max_k), dropout, is_causal, **options)
    if in_query is None:
        return attention.backward(gradient, output, on_host(logsumexp))
    return tuple(own[0] for own in attention.backward(gradient[None], output[None], on_host(logsumexp)[None]))


def _efficient(parts, bias, boundaries, longest, dropout, mask_type, scale=None, window_size=None, **others):
    _require(bias is None and not dropout and not any(others.values()), "no bias or dropout, on a stand-in")
    _require(all(part.ndim == 4 for part in parts), "four dimensions")
    _require(parts[0].shape[2] == parts[1].shape[2] == parts[2].shape[2], "as many heads of keys as of queries")
    _require(all(part.shape[-1] * part.itemsize % 16 == 0 for part in parts), "rows that are a multiple of 16 bytes")
    left = window_size - 1 if window_size else math.inf
    return _Attention(*parts, boundaries, longest, scale, left, 0 if mask_type else math.inf, mask_type)


def efficient_forward(
    query, key, value, bias, in_query, in_key, max_q, max_k, dropout, mask_type, keeps_sums=False, **options
):
    attention = _efficient((query, key, value), bias, (in_query, in_key), (max_q, max_k), dropout, mask_type, **options)
    output, logsumexp = attention.forward()
    if in_query is None:
        max_q, max_k = query.shape[1], key.shape[1]
    # A row for each example, padded to a multiple of 32.
    padded = [
        torch.nn.functional.pad(logsumexp[..., rows], (0, -(-max_q // 32) * 32 - rows.stop + rows.start))
        for rows in attention.spans[0]
    ]
    kept = torch.cat(padded)[..., : None if keeps_sums else 0].contiguous()
    seed = torch.zeros((), dtype=torch.int64)
    return output, on_device(kept), seed, seed.clone(), max_q, max_k


def efficient_backward(
    gradient,
    query,
    key,
    value,
    bias,
    output,
    in_query,
    in_key,
    max_q,
    max_k,
    logsumexp,
    dropout,
    seed,
    offset,
    mask_type,
    bias_requires_grad,
    **options,
):
    options.pop("num_splits_key", None)
    attention = _efficient((query, key, value), bias, (in_query, in_key), (max_q, max_k), dropout, mask_type, **options)
    _require(logsumexp.shape[-1], "compute_log_sumexp in the forward pass")
    whole = torch.zeros(attention.query.shape[:-1])
    for rows, own in zip(attention.spans[0], on_host(logsumexp).chunk(len(attention.spans[0])), strict=True):
        whole[..., rows] = own[..., : rows.stop - rows.start]
    return *attention.backward(gradient, output, whole), None
