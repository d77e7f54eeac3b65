#!/usr/bin/env python3
"""Measure a cluster on loopback: a gateway's costs, slow hosts and clients, outages, and a large catalog.

It needs what packaging/trial-cluster needs.
"""

import json
import os
import re
import signal
import statistics
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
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
SMALL_PUTS = ["--chunk-size", "4KiB", "--jobs", 32, "--chunks", 2000]
LARGE_PUTS = ["--chunk-size", "64MiB", "--jobs", 8, "--chunks", 16]
# Long enough for a gateway to find a slow host, and to try it again.
WRITING_SECONDS = 90
SLOW_UPLOADS = 100

# Mirrored chunks that exist only in the catalog, with ids spread evenly over all that are possible.
FILL = """
    set synchronous_commit = off;
    create or replace temporary view filler as select number, convert_to('fill/' || lpad(number::text, 9, '0'), 'utf8') as key,
        rpad(lpad(to_hex(number * {stride}), 15, '0'), 32, '1')::uuid as blob
    from generate_series({first}::bigint, {end} - 1) number;
    insert into chunks select key, 1, 1, 0, now(), '', uuid_send(blob) || int8send(0) || int8send(1) || int4send(0) from filler;
    insert into blobs select blob, 1, 1, 1, 1 from filler;
    insert into uses select blob, key from filler;
    insert into shards select blob, shard, 1 + (number + shard) % 4, 1 from filler, lateral generate_series(0, 1) shard;
"""
# Each row goes into the log, as that of a put does.
LOG_ROWS = """
    insert into outbox (key, chunks, bytes) select key, 1, 1 from filler;
    insert into outbox (blob) select blob from filler;
"""
LOG_TOTALS = "insert into outbox (chunks, bytes) select count(*), count(*) from filler"
ROWS_A_RECORD = 20_000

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

    def control(self, command: str, *args: str) -> None:
        common.output_of(SCRIPT, command, self.directory, *args)

    @property
    def catalog(self) -> str:
        found = re.search(
            "CHUNKSERVER_CATALOG=(.*)", (self.directory / "env").read_text()
        )
        assert found is not None
        return found[1]

    def sql(self, statements: str) -> str:
        return common.output_of("psql", "-XAtq", self.catalog, "-c", statements).strip()

    def await_none(self, rows: str) -> None:
        while self.sql(f"select exists (select from {rows})") == "t":
            time.sleep(0.1)

    def await_first_scrub(self) -> None:
        """That scrub would take the shards of FILL for lost ones."""
        self.await_none("nodes where scrub_due <= now()")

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


def reads_with_slow_host(binary: Path, directory: str) -> list[str]:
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
    return [
        "Reads of 64 MiB on 6 nodes, MB/s",
        common.median_and_range(rates[False]),
        common.median_and_range(rates[True]),
        f"{ratio:.0%}",
    ]


def puts_per_second(server: common.Server, load: Sequence[object]) -> float:
    """The mean over WRITING_SECONDS of puts."""
    puts, seconds = 0.0, 0.0
    while seconds < WRITING_SECONDS:
        (row,) = server.bench("--rw", "write", *load)
        puts += row["ops"]
        seconds += row["seconds"]
    return puts / seconds


def writes_with_slow_host(
    binary: Path, directory: str, nodes: int, load: Sequence[object]
) -> list[str]:
    # The drives must fit in memory. With the default grace, the deleted chunks would fill them.
    settings = [f"nodes={nodes}", "zone_mib=4", "gateway_flags=--garbage-grace 3s"]
    with running(binary, directory, *settings) as trial:
        sound = puts_per_second(trial.gateway, load)
        with slowed(trial.pid("node-1")):
            slow = puts_per_second(trial.gateway, load)
    return [
        f"Puts of {load[1]} on {nodes} nodes, a second",
        f"{sound:,.1f}",
        f"{slow:,.1f}",
        f"{slow / sound:.0%}",
    ]


def slow_host(binary: Path, directory: str) -> str:
    """At 4+2, so that 7 nodes have one to spare and 6 have none."""
    rows = [reads_with_slow_host(binary, directory)]
    for nodes, load in [(6, SMALL_PUTS), (7, LARGE_PUTS), (6, LARGE_PUTS)]:
        rows.append(writes_with_slow_host(binary, directory, nodes, load))
    return common.table(["Work", "All hosts sound", "One host slow", "Share"], rows)


def gets_beside_uploads(server: common.Server, kb_per_second: int) -> list[object]:
    """Get 1 KB once a second, while many uploads take 30 s each."""
    get = ["--chunk-size", 1000, "--jobs", 1, "--chunks", 1, "--keep", "small"]
    server.bench("--rw", "write", *get)
    command: list[object] = [server.binary, "bench", "run"]
    command += ["--server", server.url, "--json"]
    command += ["--rw", "write", "--io-size", "16KiB"]
    command += ["--jobs", SLOW_UPLOADS, "--chunks", SLOW_UPLOADS]
    command += ["--writer-rate", f"{kb_per_second}KB"]
    command += ["--chunk-size", f"{30 * kb_per_second}KB"]
    times_ms = []
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as uploads:
        while uploads.poll() is None:
            time.sleep(1)
            times_ms.append(server.bench("--rw", "read", *get)[0]["max_ms"])
        # It prints its row even if uploads have failed.
        (row,) = json.loads(uploads.communicate()[0])
    return [
        f"{SLOW_UPLOADS} at {kb_per_second} KB/s",
        row["errors"],
        f"{row['seconds']:.0f}",
        f"{statistics.median(times_ms):,.1f}",
        f"{max(times_ms):,.1f}",
    ]


def slow_uploads(binary: Path, directory: str) -> str:
    with running(binary, directory, "nodes=6") as trial:
        rows = [gets_beside_uploads(trial.gateway, rate) for rate in [100, 40]]
    return common.table(
        ["Uploads", "Failed", "Seconds", "A get of 1 KB, ms", "The slowest"], rows
    )


def small_puts(binary: Path, directory: str) -> str:
    def rates(trial: Trial) -> str:
        runs = [trial.gateway.bench("--rw", "write", *SMALL_PUTS) for _ in range(RUNS)]
        return common.median_and_range([row["ops_per_s"] for (row,) in runs])

    with running(binary, directory, "data=2", "parity=1", "nodes=3") as trial:
        rows = [["No snapshot", rates(trial)]]
        psql = ["psql", "-Xq", "-o", os.devnull, trial.catalog]
        with subprocess.Popen(psql, stdin=subprocess.PIPE, bufsize=0) as holder:
            assert holder.stdin is not None
            holder.stdin.write(b"begin isolation level repeatable read; select 1;\n")
            for name in ["A snapshot is held", "It is still held"]:
                rows.append([name, rates(trial)])
    return common.table(["PostgreSQL", "Puts of 4 KiB a second, with 32 jobs"], rows)


def seconds_until_put(trial: Trial) -> tuple[float, str]:
    """From when a server of the catalog takes writes. Also returns that server's name."""
    primary = f"{trial.catalog}?target_session_attrs=read-write"
    ask = ["psql", "-XAt", primary, "-c", "show port"]
    while not (port := subprocess.run(ask, capture_output=True, check=False).stdout):
        time.sleep(0.02)
    started = time.monotonic()
    put = [str(trial.gateway.binary), "put", "key", __file__]
    put += ["--server", trial.gateway.url]
    while subprocess.run(put, capture_output=True, check=False).returncode != 0:
        time.sleep(0.02)
    return time.monotonic() - started, f"catalog-{int(port) - PORT}"


def outage(binary: Path, directory: str) -> str:
    rows = []
    for event, servers in [("A restart", 0), ("A failover under Patroni", 3)]:
        settings = ["data=2", "parity=1", "nodes=3", f"patroni={servers}"]
        with running(binary, directory, *settings) as trial:
            _, primary = seconds_until_put(trial)
            times = []
            for _ in range(3):
                # The standbys settle meanwhile.
                time.sleep(5 * servers)
                killed = primary
                trial.control("kill", "KILL", killed)
                if servers == 0:
                    trial.control("up", killed)
                seconds, primary = seconds_until_put(trial)
                times.append(seconds)
                trial.control("up", killed)
        rows.append([event, ", ".join(f"{seconds:.1f}" for seconds in sorted(times))])
    return common.table(["Event", "Seconds from a new primary to a put"], rows)


def restore(binary: Path, _: str) -> str:
    rows = []
    for count in [200_000, 2_000_000]:
        with running(
            binary, tempfile.gettempdir(), "data=2", "parity=1", "nodes=4"
        ) as trial:
            trial.await_first_scrub()
            for first in range(0, count, ROWS_A_RECORD):
                end = first + ROWS_A_RECORD
                fill = FILL.format(first=first, end=end, stride=2**60 // count)
                trial.sql(fill + LOG_ROWS)
                trial.await_none("outbox")
            trial.await_none("records, log where number > published")
            trial.control("kill", "KILL", "gateway-1", "node-1")
            trial.sql("drop owned by current_user")
            command = [str(binary), "cluster", "restore"]
            command += [f"127.0.0.1:{PORT + 50 + node}" for node in [2, 3, 4]]
            started = time.monotonic()
            child = subprocess.Popen(
                [*command, "--catalog", trial.catalog], stdout=subprocess.DEVNULL
            )
            peak_kib = os.wait4(child.pid, 0)[2].ru_maxrss
            seconds = time.monotonic() - started
            assert trial.sql("select count(*) from chunks") == str(count)
        rate = f"{count / seconds:,.0f}"
        rows.append([f"{count:,}", f"{seconds:.1f}", rate, peak_kib // 1024])
    return common.table(["Chunks", "Seconds", "Chunks a second", "Peak MiB"], rows)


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
            trial.await_first_scrub()
            fill = FILL.format(first=0, end=count, stride=2**60 // count)
            trial.sql(fill + LOG_TOTALS)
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
    every = [cpu, memory, slow_host, slow_uploads, small_puts, outage, restore, catalog]
    parts = {part.__name__: part for part in every}
    parser = common.parser(__doc__)
    parser.add_argument("--dir", default="/dev/shm", help="where to make the drives")
    parser.add_argument("--only", choices=list(parts), help="take only these figures")
    args = parser.parse_args()
    for name in [args.only] if args.only else parts:
        print(parts[name](args.binary, args.dir), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
