"""The recipe's `budget` block."""

from detox.evaluation.settings import FURTHER_LIMITS, BudgetSettings

__all__ = ["FURTHER_LIMITS", "BudgetSettings"]
