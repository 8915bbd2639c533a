"""Draw the chart of docs/results.md from a results file: python -m eval.picture RESULTS docs/trade-off.png"""

import sys

from matplotlib.figure import Figure

from detox.evaluation.evaluators import AXES
from detox.reporting.charts import trade_off
from detox.results.stored import load_results

if __name__ == "__main__":
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, axis in zip(figure.subplots(1, len(AXES), sharey=True), AXES, strict=True):
        trade_off(axes, load_results(sys.argv[1]), axis)
    figure.savefig(sys.argv[2], dpi=110)
