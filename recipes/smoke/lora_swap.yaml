# LoRA with layer swap, recomputation, a schedule, clipping and samples.
_base_: smoke/full

peft: {rank: 4, dropout: 0.1}
swap: {prefetch: 1}
activation_checkpointing: true
lr_scheduler: {lr_decay_style: cosine, lr_warmup_steps: 2}
clip_grad_norm: {max_norm: 1.0}
step_scheduler: {val_every_steps: 3, ckpt_every_steps: 2}
checkpoint: {keep_last: 2}
callbacks:
  sample_text: {prompts: [Book a table for two.], max_new_tokens: 8}
