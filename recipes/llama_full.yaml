# Full fine-tuning of a small Llama. About 4 GiB of memory, and 1.5 GiB of disk for each checkpoint.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

# The bundled examples are model-written. Point `path` at a file of your own.
dataset:
  path: ${bundled:examples/data/train.jsonl}
  max_length: 1024

validation_dataset:
  path: ${bundled:examples/data/validation.jsonl}
  max_length: 1024

optimizer:
  _target_: torch.optim.AdamW
  lr: 1e-4
  weight_decay: 0.01  # norms and biases are spared

lr_scheduler:
  lr_decay_style: cosine
  lr_warmup_ratio: 0.1

clip_grad_norm:
  max_norm: 1.0

step_scheduler:
  global_batch_size: 8
  local_batch_size: 4
  num_epochs: 1
  val_every_steps: 10
  ckpt_every_steps: 15

checkpoint:
  keep_last: 1
