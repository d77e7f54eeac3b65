"""The load that `versus_minio.py` puts on MinIO.

MinIO runs in its fastest mode, with no MD5 and no request signing, and the client does not
look at the bytes that it reads.
"""

import http.client
import json
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import s3_servers
from common import Row, cpu_seconds

POLICY = {
    "Version": "2012-10-17",
    "Statement": [
        {
            "Effect": "Allow",
            "Principal": {"AWS": ["*"]},
            "Action": ["s3:GetObject", "s3:PutObject"],
            "Resource": ["arn:aws:s3:::bench/*"],
        }
    ],
}

Link = http.client.HTTPConnection


def measure(
    minio: str, directory: str, chunk_bytes: int, chunks: int, jobs: int
) -> list[Row]:
    """From empty drives: write, read, and read with two drives gone."""
    payload = os.urandom(chunk_bytes)

    def write(link: Link, path: str) -> None:
        link.request("PUT", path, payload)
        reply = link.getresponse()
        body = reply.read()
        if reply.status != 200:
            raise SystemExit(f"MinIO refused a write: {body!r}")

    def read(link: Link, path: str) -> None:
        link.request("GET", path)
        reply = link.getresponse()
        window, seen = bytearray(min(chunk_bytes, 1 << 20)), 0
        while count := reply.readinto(window):
            seen += count
        if (reply.status, seen) != (200, chunk_bytes):
            raise SystemExit(f"MinIO gave status {reply.status} and {seen} bytes")

    def phase(request: Callable[[Link, str], None]) -> Row:
        def job(first: int) -> None:
            with closing(Link("127.0.0.1", server.port, timeout=60)) as link:
                for index in range(first, chunks, jobs):
                    request(link, f"/bench/{index}")

        started, cpu = time.monotonic(), cpu_seconds(server.pid)
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(job, range(jobs)))
        return {
            "mb_per_s": chunks * chunk_bytes / (time.monotonic() - started) / 1e6,
            "server_cpu_seconds": cpu_seconds(server.pid) - cpu,
        }

    with (
        tempfile.TemporaryDirectory(prefix="minio-", dir=directory) as root,
        s3_servers.minio(minio, Path(root), "--no-compat") as server,
    ):
        server.put("/bench?policy=", json.dumps(POLICY).encode())
        rows = [phase(write), phase(read)]
        for drive in ("d1", "d2"):
            Path(root, drive).rename(Path(root, f"{drive}.gone"))
        return [*rows, phase(read)]
