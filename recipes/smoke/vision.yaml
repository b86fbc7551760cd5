# A tiny random LLaVA on the bundled pictures, with LoRA on both of its swapped towers.
model:
  _target_: recipe_components.models.VisionLanguageModel
  config:
    model_type: llava
    image_token_index: 259
    vision_feature_layer: -1
    vision_config:
      {model_type: clip_vision_model, image_size: 16, patch_size: 8, hidden_size: 16, intermediate_size: 32, num_hidden_layers: 2, num_attention_heads: 2}
    text_config:
      {model_type: llama, vocab_size: 260, hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2, num_attention_heads: 4}

processor:
  _target_: recipe_components.models.ByteProcessor

peft:
  target_modules: [vision_tower, language_model]
  modules_to_save: [connector]

swap: {prefetch: 1}

dataset:
  _target_: recipe_components.data.ImageTextDataset
  path: ${bundled:examples/shapes/train.jsonl}
  validation_fraction: 0.2

optimizer: {lr: 3e-3}
step_scheduler: {global_batch_size: 4, local_batch_size: 2, max_steps: 6}
