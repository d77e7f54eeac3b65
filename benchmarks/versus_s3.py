#!/usr/bin/env python3
"""Run S3 servers in turn under one client, each time from an empty directory.

Requests are signed, and every reply must have the object's MD5 as its ETag. chunkserver and MinIO
store 6+2 shards; SeaweedFS and Garage store one copy. It needs botocore, and the servers on PATH:
micromamba create -y -p DIR -c conda-forge minio-server seaweedfs garage

The server "encrypting" is chunkserver with a master key. `--servers chunkserver encrypting` takes
the CPU time that encryption adds.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median

import common
import s3_servers
from common import LOADS, Row
from s3_client import Endpoint, Objects

# Those that run the binary under test. The others have the name of their program.
OURS = ["chunkserver", "encrypting"]
# How to start each, and what it stores.
SERVERS: dict[
    str, tuple[Callable[[str, Path], AbstractContextManager[Endpoint]], str]
] = {
    "chunkserver": (s3_servers.chunkserver, "6+2"),
    "encrypting": (s3_servers.encrypting, "6+2"),
    "minio": (s3_servers.minio, "6+2"),
    "weed": (s3_servers.seaweedfs, "one copy"),
    "garage": (s3_servers.garage, "one copy"),
}


def cpu(rows: list[Row]) -> float:
    return float(median(row["server_cpu_s_per_gb"] for row in rows))


def cells(rows: list[Row]) -> list[str]:
    rates = [row["mb_per_s"] for row in rows]
    return [common.median_and_range(rates), f"{cpu(rows):.2f}"]


def added_by_encryption(runs: dict[str, list[list[Row]]]) -> list[str]:
    """The cells of a line with the CPU time that encryption adds to puts and to gets."""
    line = []
    for phase in range(2):
        plain, encrypted = (cpu([pair[phase] for pair in runs[name]]) for name in OURS)
        line += ["", f"{encrypted - plain:+.2f}"]
    return line


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--dir", default="/dev/shm", help="where the data goes")
    parser.add_argument("--runs", type=common.positive, default=5)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    args = parser.parse_args()
    programs = {
        name: str(args.binary) if name in OURS else name for name in args.servers
    }
    for program in programs.values():
        if not shutil.which(program):
            parser.error(
                f"{program} is not on PATH; install it, or leave it out of --servers"
            )

    lines = []
    for load in args.loads:
        object_bytes, count, jobs = LOADS[load]
        objects = Objects(object_bytes, count)
        runs: dict[str, list[list[Row]]] = {name: [] for name in programs}
        for run in range(args.runs):
            print(f"{load}: run {run + 1} of {args.runs}", file=sys.stderr)
            for name, program in programs.items():
                with (
                    tempfile.TemporaryDirectory(
                        prefix=f"{name}-", dir=args.dir
                    ) as root,
                    SERVERS[name][0](program, Path(root)) as server,
                ):
                    runs[name].append(objects.measure(server, jobs))
        for name, pairs in runs.items():
            puts, gets = map(list, zip(*pairs, strict=True))
            what = [f"{load}, {jobs} jobs", f"{name}, {SERVERS[name][1]}"]
            lines.append([*what, *cells(puts), *cells(gets)])
        if all(name in runs for name in OURS):
            what = [f"{load}, {jobs} jobs", "what encryption adds"]
            lines.append([*what, *added_by_encryption(runs)])
    titles = ["Objects", "Server", "Put MB/s", "CPU s/GB", "Get MB/s", "CPU s/GB"]
    print(common.table(titles, lines))


if __name__ == "__main__":
    main()
