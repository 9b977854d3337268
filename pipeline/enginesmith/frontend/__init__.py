"""From a user's model and data to a graph, with the model's answers."""
