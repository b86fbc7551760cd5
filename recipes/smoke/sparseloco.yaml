# Local steps with a compressed outer step. The other low-communication recipes are made of the same parts.
_base_: low_communication/sparseloco

model: {hidden_size: 32, num_hidden_layers: 2}
dataset: {sequence_length: 32, validation_tokens: 256}
step_scheduler: {global_batch_size: 4, local_batch_size: 2, max_tokens: 1000}
optimizer: {inner_steps: 3}
