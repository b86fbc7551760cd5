"""From YAML and overrides to a checked recipe: read, merge, interpolate, check, build."""
