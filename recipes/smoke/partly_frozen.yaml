# Frozen and swapped lower blocks, a rate of its own for the head, and a second validation set.
_base_: smoke/full

transforms:
  freeze:
    patterns: [embed_tokens, "layers.[0-2]"]
swap: {prefetch: 0}
param_groups:
  head: {patterns: [lm_head], lr: 1e-2}
lr_scheduler: {lr_decay_style: wsd, wsd_decay_steps: 2}
validation_dataset_short:
  path: ${validation_dataset.path}
  max_length: 90
step_scheduler:
  val_batch_size: {validation_dataset: 8, validation_dataset_short: 3}
