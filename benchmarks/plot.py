"""Plot the speeds in the files that `benchmarks.race --json` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

RUNTIMES = {
    "torch-float": ("PyTorch float", "#c8c8c8"),
    "openvino-int8": ("OpenVINO int8", "#8fb3d9"),
    "ort-int8": ("ONNX Runtime int8", "#3f74ab"),
    "octavo": ("Octavo", "#d9622b"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="such as speed.svg")
    options = parser.parse_args()
    records = [json.loads(path.read_text()) for path in options.results]
    races = [race for record in records for race in record["races"]]

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(RUNTIMES)
    for number, (runtime, (label, colour)) in enumerate(RUNTIMES.items()):
        ratios = [
            next((x["ratio"] or 0 for x in race["results"] if x["runtime"] == runtime), 0)
            for race in races
        ]
        places = [place + (number + 0.5) * width - 0.4 for place in range(len(races))]
        axes.bar(places, ratios, width, label=label, color=colour)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(races)), [race["model"] for race in races])
    axes.set_ylabel("speed over the fastest peer")
    axes.set_title(f"{records[0]['cpu']}, threads: {records[0]['threads']}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(RUNTIMES), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "octavo"}):
        figure.savefig(options.output)


if __name__ == "__main__":
    main()
