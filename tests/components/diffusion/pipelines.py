"""A tiny random pipeline of each family, made and saved by stock diffusers."""

import diffusers as d
import torch
import transformers as t

from recipe_components.models import ByteTokenizer

TEXT, POOLED = 16, 8
HEADS = {"num_attention_heads": 2, "attention_head_dim": 12}
DEPTH = {"num_layers": 2, "num_single_layers": 2}


class Guardrail(torch.nn.Module):
    """Stands in for NVIDIA's, which these random models have no need of."""

    device, dtype = torch.device("cpu"), torch.float32

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


def tokenizer():
    own = ByteTokenizer()
    own.model_max_length = 20
    return own


def clip(kind=t.CLIPTextModelWithProjection):
    sizes = {"hidden_size": POOLED, "projection_dim": POOLED, "intermediate_size": 12, "num_attention_heads": 2}
    return kind(
        t.CLIPTextConfig(
            vocab_size=259, max_position_embeddings=128, num_hidden_layers=3, bos_token_id=1, eos_token_id=2, **sizes
        )
    )


def t5(kind=t.T5EncoderModel):
    return kind(kind.config_class(vocab_size=259, d_model=TEXT, d_kv=4, d_ff=12, num_layers=3, num_heads=1))


def llama(kind):
    sizes = {"hidden_size": TEXT, "intermediate_size": 12, "num_attention_heads": 1, "num_key_value_heads": 1}
    return kind(kind.config_class(vocab_size=259, num_hidden_layers=3, head_dim=8, **sizes))


def image_vae(levels=2, **options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels}
    return d.AutoencoderKL(block_out_channels=(4,) * levels, norm_num_groups=1, scaling_factor=1.5, **blocks, **options)


def wan_vae():
    statistics = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [0.5, 2.0, 1.5, 0.8]}
    return d.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **statistics)


def encoders(*models):
    suffixes = ["", "_2", "_3", "_4"]
    parts = {f"text_encoder{suffix}": model for suffix, model in zip(suffixes, models, strict=False)}
    return parts | {f"tokenizer{suffix}": tokenizer() for suffix in suffixes[: len(models)]}


def flow(**options):
    return d.FlowMatchEulerDiscreteScheduler(**{"shift": 3.0} | options)


def image_pipeline(kind, denoiser, *text, levels=2, **scheduler):
    return kind(
        transformer=denoiser, vae=image_vae(levels, shift_factor=0.2), scheduler=flow(**scheduler), **encoders(*text)
    )


def Flux():
    sizes = {
        "in_channels": 16,
        "joint_attention_dim": TEXT,
        "pooled_projection_dim": POOLED,
        "axes_dims_rope": (4, 4, 4),
    }
    denoiser = d.FluxTransformer2DModel(guidance_embeds=True, **sizes, **HEADS, **DEPTH)
    return image_pipeline(d.FluxPipeline, denoiser, clip(t.CLIPTextModel), t5(), use_dynamic_shifting=True)


def Chroma():
    sizes = {"in_channels": 16, "joint_attention_dim": TEXT, "axes_dims_rope": (4, 4, 4), "approximator_hidden_dim": 8}
    return image_pipeline(d.ChromaPipeline, d.ChromaTransformer2DModel(**sizes, **HEADS, **DEPTH), t5())


def SD3():
    sizes = {"joint_attention_dim": TEXT, "caption_projection_dim": 24, "pooled_projection_dim": 2 * POOLED}
    denoiser = d.SD3Transformer2DModel(16, in_channels=4, out_channels=4, num_layers=3, **sizes, **HEADS)
    return image_pipeline(d.StableDiffusion3Pipeline, denoiser, clip(), clip(), t5())


def SDXL(prediction_type="epsilon"):
    unet = d.UNet2DConditionModel(
        block_out_channels=(4, 8),
        norm_num_groups=1,
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=24 + POOLED,
        cross_attention_dim=2 * POOLED,
        sample_size=16,
    )
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    scheduler = d.EulerDiscreteScheduler(
        timestep_spacing="leading", steps_offset=300, prediction_type=prediction_type, **betas
    )
    return d.StableDiffusionXLPipeline(
        unet=unet, vae=image_vae(), scheduler=scheduler, **encoders(clip(t.CLIPTextModel), clip())
    )


def SDXL_v():
    return SDXL("v_prediction")


def Lumina2():
    sizes = {
        "hidden_size": 12,
        "num_attention_heads": 1,
        "num_kv_heads": 1,
        "multiple_of": 4,
        "axes_dim_rope": (4, 4, 4),
    }
    denoiser = d.Lumina2Transformer2DModel(
        in_channels=4, num_layers=2, num_refiner_layers=1, cap_feat_dim=TEXT, **sizes
    )
    return image_pipeline(d.Lumina2Pipeline, denoiser, llama(t.Gemma2Model), levels=4)


def HiDream():
    sizes = {
        "caption_channels": [TEXT, TEXT],
        "text_emb_dim": 2 * POOLED,
        "axes_dims_rope": (4, 4, 4),
        "max_resolution": (32, 32),
    }
    denoiser = d.HiDreamImageTransformer2DModel(
        2, 4, llama_layers=[0, 1, 2], num_layers=1, num_single_layers=2, **sizes, **HEADS
    )
    return image_pipeline(d.HiDreamImagePipeline, denoiser, clip(), clip(), t5(), llama(t.LlamaForCausalLM))


def Wan():
    denoiser = d.WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=TEXT, freq_dim=8, ffn_dim=16, num_layers=3, **HEADS
    )
    scheduler = d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    return d.WanPipeline(transformer=denoiser, vae=wan_vae(), scheduler=scheduler, **encoders(t5(t.UMT5EncoderModel)))


def LTXVideo():
    denoiser = d.LTXVideoTransformer3DModel(4, 4, cross_attention_dim=24, caption_channels=TEXT, num_layers=3, **HEADS)
    sizes = {
        "block_out_channels": (8,) * 4,
        "layers_per_block": (1,) * 5,
        "spatio_temporal_scaling": (True, True, False, False),
    }
    vae = d.AutoencoderKLLTXVideo(
        latent_channels=4, patch_size=2, **sizes, **{f"decoder_{key}": item for key, item in sizes.items()}
    )
    vae.latents_mean.uniform_(-1, 1), vae.latents_std.uniform_(0.5, 2)
    return d.LTXPipeline(transformer=denoiser, vae=vae, scheduler=flow(), **encoders(t5()))


def HunyuanVideo():
    sizes = {
        "text_embed_dim": TEXT,
        "pooled_projection_dim": POOLED,
        "rope_axes_dim": (4, 4, 4),
        "num_refiner_layers": 1,
    }
    vae = d.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=1
    )
    denoiser = d.HunyuanVideoTransformer3DModel(4, 4, **sizes, **HEADS, **DEPTH)
    return d.HunyuanVideoPipeline(
        transformer=denoiser, vae=vae, scheduler=flow(), **encoders(llama(t.LlamaModel), clip(t.CLIPTextModel))
    )


def cosmos_pipeline(kind, vae, scheduler):
    sizes = {"text_embed_dim": TEXT, "adaln_lora_dim": 4, "max_size": (4, 16, 16), "num_layers": 3}
    denoiser = d.CosmosTransformer3DModel(4, 4, **sizes, **HEADS)
    return kind(transformer=denoiser, vae=vae, scheduler=scheduler, safety_checker=Guardrail(), **encoders(t5()))


def Cosmos():
    statistics = {"latents_mean": torch.randn(16).tolist(), "latents_std": (torch.rand(16) + 0.5).tolist()}
    channels = {"encoder_block_out_channels": (4,) * 4, "decode_block_out_channels": (4,) * 4}
    vae = d.AutoencoderKLCosmos(latent_channels=4, num_layers=1, temporal_compression_ratio=4, **channels, **statistics)
    return cosmos_pipeline(d.CosmosTextToWorldPipeline, vae, d.EDMEulerScheduler(sigma_min=0.5, sigma_max=8.0))


def CosmosPredict2():
    scheduler = flow(shift=1.0, use_karras_sigmas=True)
    return cosmos_pipeline(d.Cosmos2TextToImagePipeline, wan_vae(), scheduler)


IMAGES = [Flux, Chroma, SD3, SDXL, SDXL_v, Lumina2, HiDream, CosmosPredict2]
VIDEOS = [Wan, LTXVideo, HunyuanVideo, Cosmos]


def denoiser_of(pipeline):
    return pipeline.components.get("unet") or pipeline.transformer


@torch.no_grad()
def save_pipeline(make, folder):
    torch.manual_seed(0)
    pipeline = make()
    for parameter in denoiser_of(pipeline).parameters():  # Some start as zeros.
        parameter += 0.1 * torch.randn_like(parameter)
    if "safety_checker" in pipeline.components:
        pipeline.register_modules(safety_checker=None)
    pipeline.save_pretrained(folder, max_shard_size="40KB" if make is Wan else None)
    return folder


def load_pipeline(folder):
    guardrail = {"safety_checker": Guardrail()} if "Cosmos" in (folder / "model_index.json").read_text() else {}
    pipeline = d.DiffusionPipeline.from_pretrained(folder, **guardrail)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
