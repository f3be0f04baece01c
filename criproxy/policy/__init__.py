"""Read, validate and reload YAML policies."""
