"""The steps around a model, as the host does them. Engines are judged against these."""
