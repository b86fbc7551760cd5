# Our side of speed.py, which sets the model, the rows and the batch. The rest is as TRL has it by default.
dataset: {max_length: 1_000_000}
dataloader: {shuffle: false}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-4, weight_decay: 0}
clip_grad_norm: {max_norm: 1.0}
checkpoint: null
callbacks: {export: null}
