# Packs of 256 tokens, with the validation set cut from the training file.
_base_: smoke/full

dataset: {max_length: 256, validation_fraction: 0.1}
validation_dataset: null
dataloader: {pack_length: 256}
step_scheduler: {global_batch_size: 2, local_batch_size: 1}
