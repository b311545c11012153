"""From a YAML file to validated recipes: reading, `--set`, sweeps, secrets, the models and schema 1."""
