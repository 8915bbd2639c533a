"""Who pays: the cost to harmless words and to text about groups of people."""
