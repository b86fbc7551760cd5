# Teaches DistilBERT which of six actions a request asks for. The bundled examples are model-written.
model:
  _target_: recipe_components.classification.SequenceClassifier
  pretrained_model_name_or_path: distilbert/distilbert-base-uncased

# The head is trained in full beside the adapter. Remove this to train the whole model.
peft:
  rank: 8

dataset:
  _target_: recipe_components.classification.LabelledDataset
  path: ${bundled:examples/intents/train.csv}

validation_dataset:
  _target_: recipe_components.classification.LabelledDataset
  path: ${bundled:examples/intents/validation.csv}

objective:
  _target_: recipe_components.classification.Classification

optimizer:
  _target_: torch.optim.AdamW
  lr: 1e-3

lr_scheduler:
  lr_decay_style: linear
  lr_warmup_ratio: 0.1

clip_grad_norm:
  max_norm: 1.0

step_scheduler:
  global_batch_size: 16
  local_batch_size: 16
  num_epochs: 2
  val_every_steps: 10
