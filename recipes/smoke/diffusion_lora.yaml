# LoRA on a tiny random denoiser that is swapped, from image files to an adapter that diffusers loads.
_base_: diffusion/shapes

model:
  config: {num_attention_heads: 1, num_single_layers: 2}

peft: {rank: 4}
swap: {prefetch: 1}
optimizer: {lr: 1e-2}
step_scheduler: {max_steps: 6}

callbacks:
  sample_images: {prompts: [red circle], num_inference_steps: 2}
