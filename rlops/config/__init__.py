"""From YAML and overrides to a checked, typed Config."""
