"""Draws the results of row_ops.py, or of one or more runs of generate.py.

python benchmarks/plot.py RESULTS.json... PICTURE.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from row_ops import best_peer


def row_ops(results: dict, axes: plt.Axes) -> None:
    for name, cells in results["times"].items():
        if "gelu" not in name:
            axes.plot(list(cells), [best_peer(t)[0] / t["cuda"] for t in cells.values()], marker="o", label=name)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="tokens", ylabel="best peer's time over opir's", title=f"The cuda provider, {results['device']}")


def bandwidth(results: dict, axes: plt.Axes) -> None:
    """The floor of a token over its time is the share of the memory's bandwidth that reading the weights takes."""
    shapes = {name: result for name, result in results.items() if name != "device"}
    for who, label, shift in (("opir", "opir", -0.2), ("stock", "stock transformers", 0.2)):
        timed = {row: own for row, own in enumerate(shapes.values()) if "token_ms" in own.get(who, {})}
        shares = [100 * own["floor_ms"] / own[who]["token_ms"] for own in timed.values()]
        axes.bar_label(axes.barh([row + shift for row in timed], shares, 0.4, label=label), fmt="%.0f", padding=2)
    axes.set_yticks(range(len(shapes)), shapes)
    axes.invert_yaxis()
    axes.set(xlim=(0, 100), xlabel="% of copy bandwidth", title=f"A token of generate, {results['device']}")


def main(*paths: str) -> None:
    results = {name: found for path in paths[:-1] for name, found in json.loads(Path(path).read_text()).items()}
    draw, height = (row_ops, 4.5) if "times" in results else (bandwidth, 6)
    figure, axes = plt.subplots(figsize=(9, height), layout="constrained")
    draw(results, axes)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(paths[-1], dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
