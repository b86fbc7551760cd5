# LoRA for Wan 2.1 at 14B, on videos and images together. It has never run on real weights or on a GPU.
_base_: diffusion/flux_lora

model:
  pretrained_model_name_or_path: Wan-AI/Wan2.1-T2V-14B-Diffusers

dataset:
  resolutions: [480]
  frame_counts: [17, 33]
  vae_tiling: true

dataloader:
  image_batch_size: 4
  video_batch_size: 1

objective:
  shift: 3
  guidance: null

swap:
  memory: 20GiB
  storage_dtype: bf16  # the published weights are in fp32, which is twice as much to read at each pass

callbacks:
  sample_images: {width: 480, height: 480, frames: 17, guidance_scale: 5}
