# The baseline: replicas sum their gradients at every step. Start all of these with --nproc-per-node 2 or more.
_base_: pretrain_gpt

distributed:
  dp_shard_size: 1

lr_scheduler:
  lr_decay_style: cosine
