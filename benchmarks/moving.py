#!/usr/bin/env python3
"""Measure `s3-import` against `rclone copy`, its memory, and what replication costs its source.

It needs botocore, and for `speed` rclone on the PATH. Both servers are chunkservers.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import common
import s3_servers
from common import LOADS
from s3_client import BUCKET, Endpoint, Objects
from s3_servers import WARMING_OBJECTS

VERSIONING = b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
RULES = f"""<ReplicationConfiguration><Role>far</Role><Rule><Status>Enabled</Status>
<Destination><Bucket>arn:aws:s3:::{BUCKET[1:]}</Bucket></Destination></Rule>
</ReplicationConfiguration>""".encode()
IDLE_SECONDS = 20


@contextmanager
def server(args: argparse.Namespace) -> Iterator[Endpoint]:
    with (
        tempfile.TemporaryDirectory(prefix="chunkserver-", dir=args.dir) as root,
        s3_servers.chunkserver(str(args.binary), Path(root)) as made,
    ):
        yield made


def url(of: Endpoint) -> str:
    return f"http://127.0.0.1:{of.port}"


def keys(prefix: str, of: Endpoint) -> dict[str, str]:
    return {
        f"{prefix}_ACCESS_KEY_ID": of.access_key,
        f"{prefix}_SECRET_ACCESS_KEY": of.secret_key,
    }


def run(command: Sequence[object], settings: dict[str, str]) -> tuple[float, float]:
    """Give the seconds that it took, and its peak of memory in MiB."""
    environment = {"PATH": os.environ["PATH"], "AWS_EC2_METADATA_DISABLED": "true"}
    words = [str(word) for word in command]
    started, peak = time.monotonic(), 0.0
    with subprocess.Popen(
        words, env=environment | settings, stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            # The figure of `wait4` would include this script's own memory from before the exec.
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    peak = int(line.split()[1]) / 1024
            time.sleep(0.02)
    if process.returncode != 0:
        raise SystemExit(f"{' '.join(words)} failed")
    return time.monotonic() - started, peak


def s3_import(binary: Path, source: Endpoint, to: Endpoint) -> tuple[float, float]:
    command = [binary, "s3-import", "--from", url(source), "--to", url(to)]
    command += ["--bucket", "moved"]
    return run(command, keys("SOURCE", source) | keys("AWS", to))


def rclone(source: Endpoint, to: Endpoint, *flags: str) -> tuple[float, float]:
    settings = {"RCLONE_CONFIG": "/dev/null"}
    for name, of in (("RCLONE_CONFIG_FROM", source), ("RCLONE_CONFIG_TO", to)):
        settings |= keys(name, of) | {f"{name}_ENDPOINT": url(of)}
        settings |= {f"{name}_TYPE": "s3", f"{name}_PROVIDER": "Other"}
    return run(["rclone", "copy", *flags, "from:moved", "to:moved"], settings)


def check_count(binary: Path, at: Endpoint, bucket: str, count: int) -> None:
    rows = common.rows_of(binary, "bucket", "ls", "--server", at.grpc_url)
    if [row["objects"] for row in rows if row["name"] == bucket] != [count]:
        raise SystemExit(f"the copy does not have {count} objects: {rows}")


def speed(args: argparse.Namespace) -> str:
    copiers = {
        "`s3-import`": lambda source, to: s3_import(args.binary, source, to),
        "`rclone copy`": rclone,
        "`rclone copy --transfers 32`": lambda *both: rclone(*both, "--transfers=32"),
    }
    rows = []
    for load, (object_bytes, count, jobs) in LOADS.items():
        rates: dict[str, list[float]] = {name: [] for name in copiers}
        with server(args) as source:
            source.put("/moved")
            Objects(object_bytes, count).phase(source, "PUT", jobs, "/moved/")
            for _ in range(args.runs):
                for name, copy in copiers.items():
                    with server(args) as to:
                        seconds, _ = copy(source, to)
                        check_count(args.binary, to, "moved", count)
                    rates[name].append(object_bytes * count / 1e6 / seconds)
        rows.append([load, *map(common.median_and_range, rates.values())])
    return common.table(["Objects", *(f"{name}, MB/s" for name in copiers)], rows)


def memory(args: argparse.Namespace) -> str:
    rows, step, counts = [], 50_000, (100_000, 1_000_000)
    objects = Objects(100, step)
    with server(args) as source:
        source.put("/moved")
        for count in range(step, max(counts) + 1, step):
            objects.phase(source, "PUT", 32, f"/moved/{count:07}/")
            if count in counts:
                with server(args) as to:
                    seconds, peak = s3_import(args.binary, source, to)
                    check_count(args.binary, to, "moved", count)
                rows.append([f"{count:,}", f"{peak:.1f}", f"{count / seconds:,.0f}"])
    return common.table(["Objects", "Peak memory, MiB", "Objects a second"], rows)


def wait_until_sent(binary: Path, source: Endpoint) -> None:
    while True:
        [remote] = common.rows_of(binary, "remote", "ls", "--server", source.grpc_url)
        [bucket] = remote["buckets"]
        if bucket["error"]:
            raise SystemExit(bucket["error"])
        if bucket["backlog"] == 0 and not bucket["is_scanning"]:
            return
        time.sleep(0.2)


def idle_cost(binary: Path, *both: Endpoint) -> list[str]:
    """The CPU time of each, and the requests to the drives of each."""

    def sample(of: Endpoint) -> tuple[float, int]:
        status = common.output_of(binary, "status", "--server", of.grpc_url, "--json")
        drives = json.loads(status)["drives"]
        requests = sum(drive["write_ops"] + drive["read_ops"] for drive in drives)
        return common.cpu_seconds(of.pid), requests

    time.sleep(IDLE_SECONDS)
    before = [sample(of) for of in both]
    time.sleep(IDLE_SECONDS)
    after = [sample(of) for of in both]
    return [
        f"{new[0] - old[0]:.2f} CPU s and {new[1] - old[1]} requests to drives"
        for old, new in zip(before, after, strict=True)
    ]


def replication(args: argparse.Namespace) -> str:
    object_bytes, count, jobs = 4096, 40_000, 32
    objects = Objects(object_bytes, count)
    buckets = {"Not replicated": "/plain", "Replicated": BUCKET}
    rates: dict[str, list[float]] = {case: [] for case in buckets}
    overall: dict[str, list[float]] = {case: [] for case in buckets}
    costs: dict[str, list[float]] = {case: [] for case in buckets}
    with server(args) as source, server(args) as far:
        source.put("/plain")
        for at, bucket in ((source, "/plain"), (source, BUCKET), (far, BUCKET)):
            at.put(f"{bucket}?versioning", VERSIONING)
        add = [args.binary, "remote", "add", "far", url(far)]
        run([*add, "--server", source.grpc_url], keys("AWS", far))
        source.put(f"{BUCKET}?replication", RULES)
        for number in range(args.runs):
            for case, bucket in buckets.items():
                cpu = common.cpu_seconds(source.pid)
                row = objects.phase(source, "PUT", jobs, f"{bucket}/{number}/")
                ended, rate = time.monotonic(), row["mb_per_s"] * 1e6 / object_bytes
                wait_until_sent(args.binary, source)
                rates[case].append(rate)
                overall[case].append(count / (count / rate + time.monotonic() - ended))
                costs[case].append((common.cpu_seconds(source.pid) - cpu) / count * 1e6)
        check_count(args.binary, far, BUCKET[1:], args.runs * count + WARMING_OBJECTS)
        idle = idle_cost(args.binary, source, far)
    rows = [
        [case, *(common.median_and_range(of[case]) for of in (rates, overall, costs))]
        for case in buckets
    ]
    titles = ["Bucket", "Puts a second", "Until all are sent", "Source's CPU µs each"]
    idling = f"In {IDLE_SECONDS} s idle: the source {idle[0]}; the remote {idle[1]}."
    return f"{common.table(titles, rows)}\n\n{idling}"


def main() -> None:
    cases = {"speed": speed, "memory": memory, "replication": replication}
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--dir", default="/dev/shm", help="where to make the drives")
    parser.add_argument("--runs", type=common.positive, default=3)
    args = parser.parse_args()
    for case in args.only:
        print(cases[case](args), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
