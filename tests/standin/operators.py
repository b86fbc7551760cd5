"""Says how each operator runs on a stand-in. Most take the CPU's kernel, through kernels.cpp."""

import enum

import torch

from tests.standin import attention, library, waits

aten = torch.ops.aten
on_host, on_device = torch.ops.standin.on_host, torch.ops.standin.on_device
Trait = enum.IntFlag("Trait", "AS_IS WAITS COPIES INDEXES EMPTY NO_BF16 SOFTMAX RANDOM")

_TRAITS = {
    # They change only a tensor's description, on whatever device it is.
    Trait.AS_IS: "as_strided view _reshape_alias unfold view_as_real view_as_complex set_ resize_ is_set_to",
    # The host needs their result, or its size.
    Trait.WAITS: "_local_scalar_dense equal nonzero masked_select bincount _unique _unique2 unique_dim "
    "unique_consecutive unique_dim_consecutive _linalg_svd _linalg_eigh _linalg_check_errors",
    Trait.COPIES: "copy_",
    Trait.INDEXES: "index _index_put_impl_",
    Trait.EMPTY: "empty empty_strided",
    Trait.SOFTMAX: "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data",
    Trait.NO_BF16: "mm bmm addmm addmm_ baddbmm baddbmm_ convolution _grouped_mm",
}
# torch composes these of other operators, in a way that a real device does not take.
_WHOLE = {"copy_", "convolution", "convolution_backward", "_grouped_mm", "_linalg_check_errors"}
_library = torch.library.Library("aten", "IMPL")


def register(kind):
    key = kind.device.upper()
    own = _cuda_kernels(kind) if kind.device == "cuda" else _mps_kernels()
    traits = {name: trait for trait, names in _TRAITS.items() for name in names.split()}
    if kind.capability is None or kind.capability >= (8, 0):
        traits = {name: trait for name, trait in traits.items() if trait != Trait.NO_BF16}
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, name = full_name.split("::")
        stem, _, overload = name.partition(".")
        is_served = space == "aten" and (has_kernel(full_name, "CPU") or name in _WHOLE)
        is_served |= space == "bitsandbytes" and kind.device == "cuda"
        if is_served and name not in own and not has_kernel(full_name, key):
            tags = torch._C._get_operation_overload(f"{space}::{stem}", overload)[2]
            trait = traits.get(stem, 0) | (Trait.RANDOM if torch.Tag.nondeterministic_seeded in tags else 0)
            library.load().serve(space.encode(), name.encode(), int(trait))
    for name, kernel in own.items():
        _library.impl(name, kernel, key)
    if kind.device == "mps":
        _library.impl("scaled_dot_product_attention", own["scaled_dot_product_attention"], "AutogradMPS")


def _repeat_interleave(repeats, *, output_size=None):
    if output_size is None:
        waits.note("repeat_interleave without output_size")
    return on_device(aten.repeat_interleave(on_host(repeats), output_size=output_size))


def _cuda_kernels(kind):
    def needing(capability, kernel):
        def checked(*arguments, **options):
            if kind.capability < capability:
                raise RuntimeError(f"This operator needs a GPU of capability {capability}.")
            if kind.capability < (8, 0) and arguments[0].dtype is torch.bfloat16:
                raise RuntimeError("This device has no BFloat16.")
            return kernel(*arguments, **options)

        return checked

    def addmm(bias, left, right, out_dtype, *, beta=1, alpha=1, out=None):
        result = torch.addmm(bias.float(), left.float(), right.float(), beta=beta, alpha=alpha).to(out_dtype)
        return result if out is None else out.copy_(result)

    def matmul(left, right, out_dtype, *, out=None):
        result = (left.float() @ right.float()).to(out_dtype)
        return result if out is None else out.copy_(result)

    def histc(values, bins=100, min=0, max=0):
        """CUDA's also counts integers."""
        if min == max:
            waits.note("histc without a range")
        return on_device(on_host(values).float().histc(bins, min, max).to(values.dtype))

    widening = {"mm": matmul, "bmm": matmul, "addmm": addmm}
    return {
        **{f"{name}.{form}": needing((7, 0), own) for name, own in widening.items() for form in ("dtype", "dtype_out")},
        "histc": histc,
        "record_stream": lambda tensor, stream: None,
        "repeat_interleave.Tensor": _repeat_interleave,
        "_scaled_mm": needing((8, 9), None),
        "_flash_attention_forward": needing((8, 0), attention.flash_forward),
        "_flash_attention_backward": needing((8, 0), attention.flash_backward),
        "_efficient_attention_forward": needing((5, 0), attention.efficient_forward),
        "_efficient_attention_backward": needing((5, 0), attention.efficient_backward),
    }


def _mps_kernels():
    def baddbmm(start, left, right, *, beta=1, alpha=1):
        """pytorch/pytorch#187521: with a beta of 0, a NaN in `start` still comes through."""
        return beta * start + alpha * torch.bmm(left, right)

    def attend(query, key, value, attn_mask=None, *others, **options):
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, *others, **options)[0]

    return {
        "baddbmm": baddbmm,
        "baddbmm_": lambda start, *batches, **options: start.copy_(baddbmm(start, *batches, **options)),
        "baddbmm.out": lambda *tensors, out, **options: out.copy_(baddbmm(*tensors, **options)),
        "repeat_interleave.Tensor": _repeat_interleave,
        "scaled_dot_product_attention": attend,
    }
