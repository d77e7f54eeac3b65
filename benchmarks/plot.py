#!/usr/bin/env python3
"""Draw the cases that sweep.py has saved as one picture. Needs matplotlib."""

import argparse
import json
import math
from pathlib import Path

import matplotlib.pyplot as plt
from common import Row

COLUMNS = 2
COLOURS = {"fill": "#1f63b5", "spread": "#d9650b"}
STYLES = {"write": "o-", "read": "s--"}


def draw(axes: plt.Axes, rows: list[Row]) -> None:
    jobs = sorted({row["jobs"] for row in rows})
    lines: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        lines.setdefault((row["allocator"], row["rw"]), []).append(row)
    for (allocator, rw), line in lines.items():
        places = [jobs.index(row["jobs"]) for row in line]
        rates = [row["mb_per_s"] for row in line]
        label = f"{allocator.capitalize()}, {rw}"
        axes.plot(places, rates, STYLES[rw], c=COLOURS[allocator], ms=4, label=label)
    axes.set_xticks(range(len(jobs)), jobs)
    top = 1.08 * max(row["mb_per_s"] for row in rows)
    axes.set(xlabel="jobs", ylabel="modelled MB/s", ylim=(0, top))
    axes.grid(axis="y", alpha=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path, help="the .json files")
    parser.add_argument("--out", type=Path, required=True, help="an .svg or .png file")
    args = parser.parse_args()
    plt.rcParams["svg.fonttype"] = "none"
    height = math.ceil(len(args.cases) / COLUMNS)
    figure = plt.figure(figsize=(10, 3.1 * height), layout="constrained")
    for number, case in enumerate(args.cases, start=1):
        axes = figure.add_subplot(height, COLUMNS, number)
        draw(axes, json.loads(case.read_text()))
        drive, drives, pool = case.stem.split("-", 2)
        axes.set_title(f"{drives} {drive} drives, {pool}")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
