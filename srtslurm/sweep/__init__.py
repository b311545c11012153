"""A YAML file to points: reading, `--set`, and expansion."""
