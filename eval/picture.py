"""The README's picture, from a results file: python -m eval.picture RESULTS docs/trade-off.png"""

import sys

from matplotlib.figure import Figure

from detox.evaluation.results import load_results
from detox.reporting.charts import against_perplexity, against_retention

if __name__ == "__main__":
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, draw in zip(figure.subplots(1, 2, sharey=True), (against_perplexity, against_retention), strict=True):
        draw(axes, load_results(sys.argv[1]))
    figure.savefig(sys.argv[2], dpi=110)
