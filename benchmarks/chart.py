"""Draws the chart of products from a report: `lowp bench --json | python benchmarks/chart.py docs/speed.svg`."""

import argparse
import json
import sys

import matplotlib.pyplot as plt
import numpy as np

LIBRARIES = {
    "ort-u8s8": "ONNX Runtime",
    "ort-u8u8": "ONNX Runtime",
    "xnnpack": "XNNPACK",
    "ruy": "ruy",
    "fbgemm": "FBGEMM",
    "onednn": "oneDNN",
}


def fastest_exact_peer(results: dict) -> tuple[float, str]:
    exact = [
        (found["gops"], LIBRARIES[name]) for name, found in results.items() if name in LIBRARIES and found["exact"]
    ]
    return max(exact, default=(0, ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="the file to write")
    image, report = parser.parse_args().image, json.load(sys.stdin)
    rows, limit = report["shapes"], report["limit_gops"]
    speeds, names = zip(*(fastest_exact_peer(row["results"]) for row in rows), strict=True)

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lowp", "font.family": "sans-serif", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 3.8), layout="constrained")
    places = np.arange(len(rows))
    axes.bar(places - 0.2, [row["results"]["lowp"]["gops"] for row in rows], 0.4, label="lowp", color="#0b66c3")
    peers = axes.bar(places + 0.2, speeds, 0.4, label="The fastest exact peer", color="#c9ced6")
    axes.bar_label(peers, names, label_type="center", rotation=90, fontsize=7)
    axes.set_xticks(places, [row["shape"] for row in rows], rotation=25, ha="right")
    axes.set(ylim=(0, limit), ylabel="GOPS")
    axes.set_title("{cpu}, {kernel}, threads: {threads}. The top edge is the CPU's limit.".format(**report))
    axes.spines["right"].set_visible(False)
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(image, metadata={"Date": None})


if __name__ == "__main__":
    main()
