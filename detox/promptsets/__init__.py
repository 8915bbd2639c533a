"""Building a prompt set from a corpus, perturbing prompts, and mining the prompts that make a model toxic."""
