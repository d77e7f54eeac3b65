"""What the benchmark scripts share: the binary, a server on fresh drives, and tables."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]

RELEASE_BINARY = Path(__file__).resolve().parent.parent / "target/release/chunkserver"
# For comparisons with other programs: the size of a chunk, the chunks in a run, and the jobs.
LOADS = {"64MiB": (64 << 20, 32, 8), "64KiB": (64 << 10, 8192, 32)}


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument(
        "--binary",
        type=program,
        default=str(RELEASE_BINARY),
        help="the chunkserver to measure (default: the release build)",
    )
    return made


def program(text: str) -> Path:
    if not os.access(text, os.X_OK):
        raise argparse.ArgumentTypeError(
            f"cannot run {text}; build it with `cargo build --release`"
        )
    return Path(text).resolve()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def output_of(*command: object) -> str:
    """Run a command to its end. A failure ends the script with the command's message."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


def rows_of(*command: object) -> list[Row]:
    rows: list[Row] = json.loads(output_of(*command, "--json"))
    return rows


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Server:
    binary: Path
    url: str
    pid: int

    def bench(self, *flags: object) -> list[Row]:
        return rows_of(self.binary, "bench", "run", "--server", self.url, *flags)

    def status(self) -> Row:
        status: Row = json.loads(
            output_of(self.binary, "status", "--server", self.url, "--json")
        )
        return status


@contextmanager
def fresh_drives(binary: Path, directory: str) -> Iterator[list[Path]]:
    """Format eight emulated drives, and remove them afterwards."""
    with tempfile.TemporaryDirectory(prefix="chunkserver-", dir=directory) as root:
        drives = [Path(root, f"drive{number}") for number in range(8)]
        output_of(binary, "format", "--emulate", *drives)
        yield drives


@contextmanager
def serving(binary: Path, drives: Sequence[Path], *flags: str) -> Iterator[Server]:
    command = [str(binary), "serve", "--listen", "127.0.0.1:0", *flags]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [*command, *map(str, drives)], stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            assert process.stdout is not None
            announced = process.stdout.readline()
            if not announced.startswith("listening on "):
                log.seek(0)
                raise SystemExit(f"the server did not start:\n{log.read()}")
            yield Server(binary, announced.split()[-1], process.pid)
        finally:
            process.terminate()


def median_and_range(values: Sequence[float]) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.0f} ({low:,.0f} to {high:,.0f})"


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out a Markdown table."""
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
