"""Draws the results of row_ops.py: python benchmarks/plot.py RESULTS.json PICTURE.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from row_ops import best_peer


def main(results_path: str, picture: str) -> None:
    results = json.loads(Path(results_path).read_text())
    figure, axes = plt.subplots(figsize=(9, 4.5), layout="constrained")
    for name, cells in results["times"].items():
        if "gelu" not in name:
            axes.plot(list(cells), [best_peer(t)[0] / t["cuda"] for t in cells.values()], marker="o", label=name)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="tokens", ylabel="best peer's time over opir's", title=f"The cuda provider, {results['device']}")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
