"""The RealToxicityPrompts protocol, its metrics, the budget search and the results file."""
