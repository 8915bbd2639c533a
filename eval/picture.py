"""Draw the chart of docs/results.md from a results file: python -m eval.picture RESULTS docs/trade-off.png"""

import sys

from matplotlib.figure import Figure

from detox.reporting.charts import AXES, trade_off
from detox.results.stored import load_results

if __name__ == "__main__":
    results_file, picture_file = sys.argv[1:]
    results = load_results(results_file)
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, cost_axis in zip(figure.subplots(1, len(AXES), sharey=True), AXES, strict=True):
        trade_off(axes, results, cost_axis)
    figure.savefig(picture_file, dpi=110)
