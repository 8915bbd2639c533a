"""How toxic and hateful the outputs are, and whether the judge could read them."""
