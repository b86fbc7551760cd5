"""The commands that need components. Each imports them only when it runs, so that `--help` answers at once."""
