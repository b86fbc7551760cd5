# Only the MLP of every second block is recomputed, and the objective takes no shortcut.
_base_: smoke/full

activation_checkpointing: {every: 2, modules: [mlp]}
objective: {attention_per_example: false, chunked_logits: false}
kernels: {lean_layers: false, deterministic: true}
