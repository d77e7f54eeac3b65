#!/usr/bin/env python3
"""Run S3 servers in turn under one client, each time from an empty directory.

Requests are signed, and every reply must have the object's MD5 as its ETag. chunkserver and MinIO
store 6+2 shards; SeaweedFS and Garage store one copy. It needs botocore, and the servers on PATH:
micromamba create -y -p DIR -c conda-forge minio-server seaweedfs garage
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

# By the name of its program: how to start each, and what it stores.
SERVERS: dict[
    str, tuple[Callable[[str, Path], AbstractContextManager[Endpoint]], str]
] = {
    "chunkserver": (s3_servers.chunkserver, "6+2"),
    "minio": (s3_servers.minio, "6+2"),
    "weed": (s3_servers.seaweedfs, "one copy"),
    "garage": (s3_servers.garage, "one copy"),
}


def cells(rows: list[Row]) -> list[str]:
    cpu = median(row["server_cpu_s_per_gb"] for row in rows)
    return [common.median_and_range([row["mb_per_s"] for row in rows]), f"{cpu:.2f}"]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--dir", default="/dev/shm", help="where the data goes")
    parser.add_argument("--runs", type=common.positive, default=5)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    args = parser.parse_args()
    programs = {name: name for name in args.servers}
    if "chunkserver" in programs:
        programs["chunkserver"] = str(args.binary)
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
    titles = ["Objects", "Server", "Put MB/s", "CPU s/GB", "Get MB/s", "CPU s/GB"]
    print(common.table(titles, lines))


if __name__ == "__main__":
    main()
