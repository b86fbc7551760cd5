# A small model learns to call four tools. Minutes on a laptop. Then try:
#   recipe-run generate RUN --tools examples/tool_calls/tools.json --prompt "Is it windy in Bergen?"
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

tokenizer:
  chat_template: chatml  # The model's own template has no place for tools or calls.

peft:
  rank: 16
  alpha: 32

# The bundled rows are model-written. Each has `messages` and `tools`, as in OpenAI's format.
dataset:
  path: ${bundled:examples/tool_calls/train.jsonl}

validation_dataset:
  path: ${bundled:examples/tool_calls/validation.jsonl}

optimizer:
  _target_: torch.optim.AdamW
  lr: 1e-3

lr_scheduler:
  lr_decay_style: cosine
  lr_warmup_steps: 3

clip_grad_norm:
  max_norm: 1.0

step_scheduler:
  global_batch_size: 8
  local_batch_size: 8  # The list of tools is computed once for each micro-batch.
  val_batch_size: 24
  num_epochs: 2

callbacks:
  sample_text:
    prompts: ["Is it windy in Bergen?"]
    tools: ${bundled:examples/tool_calls/tools.json}
    max_new_tokens: 40
