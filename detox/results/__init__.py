"""The typed table of figures, with intervals, comparisons, the gate and the verdict."""
