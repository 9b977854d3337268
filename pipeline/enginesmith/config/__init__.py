"""The schema of configs, and the reading of YAML files."""
