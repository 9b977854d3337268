def apply(model, backend): return {}
