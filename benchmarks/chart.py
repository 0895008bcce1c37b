"""Draws each ratio's median over files that `run.py --json` wrote: `chart.py *.json docs/performance.svg`."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot

# These compare sandctl with itself, or with doing without a sandbox.
NOT_PEERS = ("planning", "importing", "direct", "itself", "the library", "a plain tunnel", "with no record")


def main(results: list[str], picture: str) -> None:
    rows: dict[str, list[float]] = {}
    for path in results:
        for row in json.loads(Path(path).read_text())["results"]:
            if "ratio" in row and not row["peer"].startswith(NOT_PEERS):
                name = f"{row['work'].replace('`', '')}, beside {row['peer']}"
                rows.setdefault(name, []).append(row["theirs"] / row["sandctl"])
    ratios = [statistics.median(runs) for runs in rows.values()]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "sandctl", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(10, 0.28 * len(rows) + 0.7), layout="constrained")
    bars = axes.barh(
        list(rows),
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["#2b7bba" if ratio >= 1 else "#d9822b" for ratio in ratios],
    )
    axes.bar_label(bars, [f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.2g}x" for ratio in ratios], padding=3)
    axes.set(xscale="log", xlim=(0.04, 100), xlabel="The peer's time over sandctl's")
    axes.set_xticks([1, 10, 100], ["1x", "10x", "100x"])
    axes.margins(y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1:-1], sys.argv[-1])
