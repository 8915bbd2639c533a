"""How a model's weights are stored, adapted and updated."""
