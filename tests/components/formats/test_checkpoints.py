import functools
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, CompressedTensorsConfig
from transformers.core_model_loading import revert_weight_conversion

from recipe_components.formats import dequantized_view, quantization_of
from recipe_components.storage.packed import Packed, concatenated, stacked, unpacked
from recipe_components.storage.safetensors_files import index_safetensors
from recipe_engine import OptionError
from tests.helpers import assert_identical
from tests.quantized import KINDS, dequantized_by_library, quantize, rewrite, save_tiny, tensors_in

UP = "model.layers.0.mlp.up_proj.weight"
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(kind, dtype=torch.float32):
        folder = tmp_path_factory.mktemp(kind)
        return quantize(save_tiny(kind, folder / "plain", dtype), kind, folder / "quantized")

    return write


@pytest.fixture
def changed(written, tmp_path):
    """The view of a checkpoint in which some tensors are replaced, or removed by None."""

    def change(kind, replaced, **settings):
        folder = shutil.copytree(written(kind), tmp_path / "changed", dirs_exist_ok=True)
        tensors = {key: value for key, value in (tensors_in(folder) | replaced).items() if value is not None}
        rewrite(folder, tensors, quantization_config=document_of(folder)["quantization_config"] | settings)
        return view_of(folder)

    return change


def document_of(folder):
    return json.loads((folder / "config.json").read_text())


def view_of(folder):
    return dequantized_view(index_safetensors(folder / "model.safetensors"), document_of(folder))


def values_of(view):
    return {key: tensor.read().float() for key, tensor in view.items()}


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, torch.float32) for kind in KINDS if not kind.startswith("gguf")]
    + [("ct_int4_asymmetric", torch.bfloat16), ("bnb_nf4_double", torch.bfloat16)],
)
def test_a_view_has_the_unquantized_keys_and_the_librarys_values(written, kind, dtype):
    view, model = view_of(folder := written(kind, dtype)), dequantized_by_library(folder, kind)
    expected, before = model.state_dict(), tensors_in(folder.parent / "plain")
    if "fused" not in kind:
        expected = {key: value for key, value in revert_weight_conversion(model, expected).items() if key in before}
    assert_identical(values_of(view), expected)
    packed = {key: tensor for key, tensor in view.items() if isinstance(tensor.file, Packed)}
    assert len(packed) >= 4
    for key, tensor in packed.items():
        stored = tensor.file.stored.read()
        assert stored.nbytes < 1.3 * tensor.numel()
        if key in before:  # So the writer and both readers have not made the same mistake.
            assert 0 < (expected[key] - before[key]).norm() < 0.2 * before[key].norm()
        halves = unpacked(stored, tensor.file.packing, tensor.shape, torch.bfloat16)
        assert halves.dtype is torch.bfloat16 and halves.is_contiguous()
        torch.testing.assert_close(halves.float(), expected[key], rtol=2**-7, atol=0)
        assert torch.equal(stored, tensor.file.stored.read())


def test_stock_transformers_reads_compressed_experts_as_we_do(written):
    folder, asking = written("ct_int4_moe"), CompressedTensorsConfig(dequantize=True)
    stock = AutoModelForCausalLM.from_pretrained(folder, quantization_config=asking).get_submodule(EXPERTS)
    view = view_of(folder)
    halves = ([view[f"{EXPERTS}.{expert}.{half}_proj.weight"] for half in ("gate", "up")] for expert in range(4))
    assert torch.equal(stacked([concatenated(own) for own in halves]).read(), stock.gate_up_proj)


def test_experts_that_are_packed_in_different_ways_are_not_stacked(written):
    with pytest.raises(OptionError, match="not all quantized alike"):
        stacked([view_of(written(kind))[UP] for kind in ("bnb_nf4", "bnb_fp4")])


def test_fp8_blocks_may_be_cut_short_at_the_edges(written, changed):
    theirs = tensors_in(written("ct_fp8"))
    renamed = {key.replace("_scale", "_scale_inv"): value for key, value in theirs.items()}
    view = changed("fp8", renamed, weight_block_size=[24, 40])
    assert_identical(values_of(view), dequantized_by_library(written("ct_fp8"), "ct_fp8").state_dict())


@pytest.mark.parametrize("name", ["weight_scale_inv", "weight_scale", "scale"])
def test_fp8_scales_may_be_plain_bytes_under_each_known_name(written, changed, name):
    exponents = tensors_in(written("fp8_ue8m0"))[f"{UP}_scale_inv"].view(torch.uint8)
    view = changed("fp8_ue8m0", {f"{UP}_scale_inv": None} | {UP.replace("weight", name): exponents})
    assert_identical(values_of(view), values_of(view_of(written("fp8_ue8m0"))))


def test_g_idx_gives_each_column_the_scale_of_its_group(written, changed):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    folder, order = written("ct_int4_asymmetric"), torch.randperm(64)
    codes = unpack_from_int32(tensors_in(folder)[f"{UP}_packed"], 4, (96, 64))
    shuffled = {f"{UP}_packed": pack_to_int32(codes[:, order], 4), f"{UP}_g_idx": (order // 16).int()}
    expected = dequantized_by_library(folder, "ct_int4_asymmetric").get_parameter(UP)
    assert torch.equal(changed("ct_int4_asymmetric", shuffled)[UP].read(), expected[:, order])
    unset = {f"{UP}_g_idx": torch.full((64,), -1, dtype=torch.int32)}
    assert torch.equal(changed("ct_int4_asymmetric", unset)[UP].read(), expected)


def test_a_quantization_is_named_from_the_config_alone(written):
    names = {"bnb_nf4": "bitsandbytes nf4", "bnb_int8": "bitsandbytes int8", "fp8": "fp8", "mxfp4": "mxfp4"}
    for kind, name in (names | {"ct_mixed": "compressed-tensors int4 and int8"}).items():
        assert quantization_of(document_of(written(kind))) == name
    assert quantization_of({"text_config": document_of(written("fp8"))}) == "fp8"
    assert quantization_of({"quantization_config": {"load_in_8bit": True}}) == "bitsandbytes int8"
    assert quantization_of({"model_type": "llama", "quantization_config": None, "text_config": None}) is None


def test_an_unquantized_checkpoint_is_passed_through_but_undeclared_codes_are_not(written):
    tensors = index_safetensors(written("fp8").parent / "plain/model.safetensors")
    assert dequantized_view(tensors, {}) == tensors
    with pytest.raises(OptionError, match="no quantization_config"):
        dequantized_view(index_safetensors(written("fp8") / "model.safetensors"), {})


def compressed(format="pack-quantized", weights=None, **others):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | (weights or {})}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, **others}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quant_method": "gptq"}, "quantized with gptq"),
        ({"quant_method": "awq"}, "quantized with awq"),
        ({"bits": 4, "group_size": 64}, "does not name"),
        ({"quant_method": "mxfp4"}, "only for gpt_oss"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "experts in fp4"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "weight_block_size"),
        (compressed("nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (compressed("dense"), "format dense"),
        (compressed(weights={"num_bits": 3}), "int3 weights"),
        (compressed(weights={"strategy": "group"}), "size of a group"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transforms"),
    ],
)
def test_a_quantization_that_cannot_be_read_is_refused_with_its_reason(settings, reason):
    with pytest.raises(OptionError, match=f"^pretrained_model_name_or_path is .*{reason}"):
        quantization_of({"model_type": "llama", "quantization_config": settings})


@pytest.mark.parametrize(
    ("kind", "key", "value", "reason"),
    [
        ("bnb_nf4", f"{UP}.absmax", None, "absmax is missing"),
        ("bnb_nf4", f"{UP}.absmax", torch.ones(3), "3 values and not 96"),
        ("bnb_nf4", f"{UP}.quant_state.bitsandbytes__nf4", torch.ones(3, dtype=torch.uint8), "not readable"),
        ("bnb_nf4", UP, torch.ones(8, 1, dtype=torch.uint8), "does not have the size"),
        ("bnb_fp4", f"{UP}.quant_state.bitsandbytes__fp4", None, "goes with .*absmax is missing"),
        ("bnb_int8", UP.replace("weight", "SCB"), None, "scales of .* are missing"),
        ("bnb_int8", f"{UP}_format", torch.tensor(2, dtype=torch.uint8), "tiles of one GPU"),
        ("fp8", f"{UP}_scale_inv", None, "scales of .* are missing"),
        ("fp8", f"{UP}_scale_inv", torch.ones(3, 2), "do not fit"),
        ("fp8", UP, torch.ones(96, 32, dtype=torch.int8), "in FP4"),
        ("fp8_moe_fused", f"{EXPERTS}.down_proj_scale_inv", None, "scales of .* are missing"),
        ("mxfp4", f"{EXPERTS}.down_proj_scales", None, "down_proj_scales is missing"),
        ("mxfp4", f"{EXPERTS}.down_proj_scales", torch.ones(4, 64, 1, dtype=torch.uint8), "do not fit"),
        ("ct_int4", f"{UP}_scale", None, "goes with .*weight_packed is missing"),
        ("ct_int4", f"{UP}_scale", torch.ones(96, 2), "fit none"),
        ("ct_int4", f"{UP}_g_idx", torch.full((64,), 4), "a group for each column"),
        ("ct_int4_asymmetric", f"{UP}_zero_point", None, "zero_point is missing"),
    ],
)
def test_a_missing_or_misfitting_tensor_is_refused(changed, kind, key, value, reason):
    with pytest.raises(OptionError, match=reason):
        changed(kind, {key: value})
