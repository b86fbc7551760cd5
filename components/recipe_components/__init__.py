"""The components that recipes name by `_target_`. Each package exports its targets."""
