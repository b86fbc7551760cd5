"""The traits that the engine itself reads from what components provide."""

# That of every layout but plain replication.
SPLIT_MODEL = "a split model"
# Of an optimizer. Each replica's gradient reaches it unsummed, and its state differs between the replicas.
OWN_SYNC = "its own gradient sync"
# Of such an optimizer, if it has the replicas train apart for `inner_steps` steps at a time.
LOCAL_STEPS = "local steps"
# Of an optimizer that carries over what a 16-bit weight rounds away, and so needs none in fp32.
COMPENSATED = "compensated rounding"

# For classes that cannot declare them.
CONFLICTS_OF_LIBRARIES = {
    library: {SPLIT_MODEL: f"the optimizers of {library} need all weights whole. Use dp_replicate_size."}
    for library in ("bitsandbytes", "pytorch_optimizer")
}
