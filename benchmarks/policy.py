#!/usr/bin/env python3
"""Measure what a bucket policy of 20 statements adds to the server's CPU time for a small get."""

import json
import statistics
import tempfile
from pathlib import Path

import common
import s3_servers
from s3_client import BUCKET, Endpoint, Objects

OBJECT_BYTES = 1024
JOBS = 8
# The buckets differ only in the policy. The one without it is measured twice, to show the noise.
CASES = {"No policy": "/plain", "No policy, again": "/other", "20 statements": BUCKET}


def policy() -> bytes:
    """Every statement is a Deny that names the get's action and caller, so none is passed over.

    Half of them fail at their last resource, and the others at their last condition.
    """
    bucket = f"arn:aws:s3:::{BUCKET[1:]}"
    statements = []
    for number in range(10):
        denial = {"Effect": "Deny", "Principal": "*", "Action": "s3:Get*"}
        elsewhere = [f"{bucket}/team-{number}/*", f"{bucket}/*/private-{number}/*.key"]
        condition = {
            "Bool": {"aws:SecureTransport": "false"},
            "NotIpAddress": {"aws:SourceIp": [f"10.{number}.0.0/16", "127.0.0.0/8"]},
        }
        statements += [
            {**denial, "Resource": elsewhere},
            {**denial, "Resource": f"{bucket}/*", "Condition": condition},
        ]
    return json.dumps({"Version": "2012-10-17", "Statement": statements}).encode()


def prefix(bucket: str) -> str:
    return f"{bucket}/backups/host-17/2026-03-01/data/block-"


def measure(server: Endpoint, count: int, rounds: int) -> dict[str, list[float]]:
    """Give the microseconds of a get in each round. The cases take turns."""
    objects = Objects(OBJECT_BYTES, count)
    for bucket in CASES.values():
        server.put(bucket)
        objects.phase(server, "PUT", JOBS, prefix(bucket))
    server.put(f"{BUCKET}?policy", policy())
    micros: dict[str, list[float]] = {case: [] for case in CASES}
    for _ in range(rounds):
        for case, bucket in CASES.items():
            row = objects.phase(server, "GET", JOBS, prefix(bucket))
            micros[case].append(row["server_cpu_s_per_gb"] * OBJECT_BYTES / 1e3)
    return micros


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--dir", default="/dev/shm", help="where to make the drives")
    parser.add_argument("--objects", type=common.positive, default=10_000)
    parser.add_argument("--rounds", type=common.positive, default=7)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="chunkserver-", dir=args.dir) as root,
        s3_servers.chunkserver(str(args.binary), Path(root)) as server,
    ):
        micros = measure(server, args.objects, args.rounds)
    plain = statistics.median(micros["No policy"])
    rows = [
        [case, common.median_and_range(times), f"{statistics.median(times) / plain - 1:+.1%}"]
        for case, times in micros.items()
    ]
    print(common.table(["Bucket", "Server's CPU µs for a get of 1 KiB", "Added"], rows))


if __name__ == "__main__":
    main()
