#!/usr/bin/env python3
"""Measure a cluster on loopback: a gateway's CPU time and memory, a slow host, and a large catalog.

It needs what packaging/trial-cluster needs.
"""

import os
import re
import signal
import statistics
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import common

SCRIPT = Path(__file__).resolve().parent.parent / "packaging/trial-cluster"
PORT = 18400
RUNS = 5
LARGE = ["--chunk-size", "64MiB", "--jobs", 8, "--chunks", 16, "--keep", "large"]
LARGE_GB = 16 * 64 * 2**20 / 1e9
CALLS = 300

# Mirrored chunks that exist only in the catalog, with ids spread evenly over all that are possible.
FILL = """
    set synchronous_commit = off;
    create temporary view filler as select number, convert_to('fill/' || lpad(number::text, 9, '0'), 'utf8') as key,
        rpad(lpad(to_hex(number * {stride}), 15, '0'), 32, '1')::uuid as blob
    from generate_series(0::bigint, {count} - 1) number;
    insert into chunks select key, 1, 1, 0, now(), '', uuid_send(blob) || int8send(0) || int8send(1) || int4send(0) from filler;
    insert into blobs select blob, 1, 1, 1, 1 from filler;
    insert into uses select blob, key from filler;
    insert into shards select blob, shard, 1 + (number + shard) % 4, 1 from filler, lateral generate_series(0, 1) shard;
"""

LOSE = """
    with lost as (
        update shards set is_lost = true from uses
        where shards.blob = uses.blob and shard = 0 and key >= 'bench/' and key < 'bench0' returning shards.blob
    )
    insert into repairs select blob, 0 from lost
"""


@dataclass(frozen=True)
class Trial:
    directory: Path
    gateway: common.Server

    def pid(self, name: str) -> int:
        return int((self.directory / "pid" / name).read_text())

    def sql(self, statements: str) -> str:
        found = re.search(
            "CHUNKSERVER_CATALOG=(.*)", (self.directory / "env").read_text()
        )
        assert found is not None
        return common.output_of("psql", "-XAtq", found[1], "-c", statements).strip()

    def seconds_in(self, method: str) -> float:
        """The time that the gateway has spent on all calls of a gRPC method."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{PORT + 30}/metrics") as reply:
            found = re.search(
                f'duration_seconds_sum{{method="{method}"}} (.*)', reply.read().decode()
            )
        return float(found[1]) if found else 0.0


@contextmanager
def running(binary: Path, parent: str, *settings: str) -> Iterator[Trial]:
    os.environ["CHUNKSERVER"] = str(binary)
    with tempfile.TemporaryDirectory(prefix="chunkserver-", dir=parent) as directory:
        common.output_of(
            SCRIPT, "start", directory, f"port={PORT}", "gateways=1", *settings
        )
        try:
            pid = int(Path(directory, "pid/gateway-1").read_text())
            yield Trial(
                Path(directory), common.Server(binary, f"127.0.0.1:{PORT + 20}", pid)
            )
        finally:
            common.output_of(SCRIPT, "stop", directory)


def cpu_per_gb(server: common.Server, work: str) -> float:
    before = common.cpu_seconds(server.pid)
    server.bench("--rw", work, *LARGE)
    return (common.cpu_seconds(server.pid) - before) / LARGE_GB


def cpu(binary: Path, directory: str) -> str:
    times: dict[tuple[str, str], list[float]] = {}
    for _ in range(RUNS):
        with (
            common.fresh_drives(binary, directory) as drives,
            common.serving(binary, drives) as node,
        ):
            for work in ["write", "read"]:
                times.setdefault((work, "node"), []).append(cpu_per_gb(node, work))
        with running(binary, directory, "nodes=6") as trial:
            for work in ["write", "read"]:
                times.setdefault((work, "gateway"), []).append(
                    cpu_per_gb(trial.gateway, work)
                )
    rows = []
    for work in ["write", "read"]:
        of_node, of_gateway = (
            statistics.median(times[work, who]) for who in ["node", "gateway"]
        )
        rows.append(
            [work, f"{of_node:.2f}", f"{of_gateway:.2f}", f"{of_gateway / of_node:.2f}"]
        )
    return common.table(["Work", "A node's CPU s/GB", "A gateway's", "Ratio"], rows)


def memory(binary: Path, directory: str) -> str:
    rows = []
    with running(binary, directory, "nodes=6") as trial:
        load = [
            "--chunk-size",
            "4MiB",
            "--jobs",
            800,
            "--chunks",
            800,
            "--stalled",
            200,
            "--keep",
            "crowd",
        ]
        for work in ["write", "read"]:
            (row,) = trial.gateway.bench("--rw", work, *load)
            status = Path(f"/proc/{trial.gateway.pid}/status").read_text()
            peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
            rows.append([work, f"{row['mb_per_s']:.0f}", f"{peak / 2**30:.0%}"])
    return common.table(
        ["Work", "MB/s", "The gateway's peak memory, of its budget"], rows
    )


@contextmanager
def slowed(pid: int) -> Iterator[None]:
    """Let a process run for 5 ms of every 100."""
    is_over = threading.Event()

    def throttle() -> None:
        while not is_over.wait(0.005):
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.095)
            os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def slow_host(binary: Path, directory: str) -> str:
    rates: dict[bool, list[float]] = {False: [], True: []}
    with running(binary, directory, "nodes=6") as trial:
        trial.gateway.bench("--rw", "write", *LARGE)

        def rate() -> float:
            return statistics.mean(
                trial.gateway.bench("--rw", "read", *LARGE)[0]["mb_per_s"]
                for _ in range(4)
            )

        for node in range(1, RUNS + 1):
            rates[False].append(rate())
            with slowed(trial.pid(f"node-{node}")):
                rates[True].append(rate())
            # The gateway shuns a slow node for 10 s.
            time.sleep(11)
    ratio = statistics.median(rates[True]) / statistics.median(rates[False])
    row = [
        common.median_and_range(rates[False]),
        common.median_and_range(rates[True]),
        f"{ratio:.0%}",
    ]
    return common.table(["Read MB/s", "With one host slow", "Share"], [row])


def costs(trial: Trial) -> list[float]:
    """The seconds for a put, a stat, a page of a listing, and the repair of a blob."""
    binary, server = trial.gateway.binary, ["--server", trial.gateway.url]
    count = int(trial.sql("select count(*) from chunks"))
    before = [trial.seconds_in(method) for method in ["Write", "Stat", "List"]]
    for call in range(CALLS):
        key = f"fill/{count * call // CALLS:09}"
        common.output_of(binary, "put", f"bench/{call}", __file__, *server)
        common.output_of(binary, "stat", key, *server)
        common.output_of(binary, "ls", key[:-3], *server)
    after = [trial.seconds_in(method) for method in ["Write", "Stat", "List"]]
    trial.sql(LOSE)
    # From the first repair on, so that the gateway's idle pause does not count.
    while (left := int(trial.sql("select count(*) from repairs"))) == CALLS:
        pass
    started = time.monotonic()
    while trial.sql("select count(*) from repairs") != "0":
        time.sleep(0.05)
    return [(end - start) / CALLS for start, end in zip(before, after)] + [
        (time.monotonic() - started) / left
    ]


def catalog(binary: Path, _: str) -> str:
    rows = []
    for count in [100_000, 10_000_000]:
        with running(
            binary, tempfile.gettempdir(), "data=2", "parity=1", "nodes=4"
        ) as trial:
            # The first scrub would take the filler's shards for lost ones.
            while (
                trial.sql("select count(*) from nodes where scrub_due <= now()") != "0"
            ):
                time.sleep(0.1)
            trial.sql(FILL.format(count=count, stride=2**60 // count))
            trial.sql("vacuum analyze")
            size = int(trial.sql("select pg_database_size(current_database())"))
            rows.append(
                [
                    f"{count:,}",
                    *(f"{seconds * 1e3:.2f}" for seconds in costs(trial)),
                    size // count,
                ]
            )
    return common.table(
        [
            "Chunks",
            "Put, ms",
            "Stat",
            "Page of 1,000",
            "Repair of a blob",
            "Bytes a chunk",
        ],
        rows,
    )


def main() -> None:
    parts = {part.__name__: part for part in [cpu, memory, slow_host, catalog]}
    parser = common.parser(__doc__)
    parser.add_argument("--dir", default="/dev/shm", help="where to make the drives")
    parser.add_argument("--only", choices=list(parts), help="take only these figures")
    args = parser.parse_args()
    for name in [args.only] if args.only else parts:
        print(parts[name](args.binary, args.dir), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
