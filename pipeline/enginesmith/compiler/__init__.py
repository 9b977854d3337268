"""From an exported graph to the one that a backend is given."""
