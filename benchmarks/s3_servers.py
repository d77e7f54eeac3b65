"""S3 servers on loopback, each with one bucket in an empty directory."""

import json
import os
import secrets
import socket
import subprocess
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import common
from s3_client import BUCKET, REGION, Endpoint

START_SECONDS_MAX = 60
WARMING_OBJECTS = 128
T = TypeVar("T")


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = (socket.create_server(("127.0.0.1", 0)) for _ in range(count))
        return [stack.enter_context(probe).getsockname()[1] for probe in probes]


@contextmanager
def running(
    command: Sequence[object], root: Path, settings: dict[str, str] | None = None
) -> Iterator[int]:
    """Give the process id. The log goes to a file, and is shown if anything fails."""
    with (
        (root / "log").open("w") as log,
        subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | (settings or {}),
            cwd=root,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        try:
            yield process.pid
        except OSError as error:
            last_lines = (root / "log").read_text()[-2000:]
            raise SystemExit(f"{command[0]}: {error}\n{last_lines}") from error
        finally:
            process.kill()


def when_up(attempt: Callable[[], T]) -> T:
    deadline = time.monotonic() + START_SECONDS_MAX
    while True:
        try:
            return attempt()
        except ConnectionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def with_bucket(server: Endpoint) -> Endpoint:
    when_up(lambda: server.put(BUCKET))

    def warm_up(number: int) -> None:
        when_up(lambda: server.put(f"{BUCKET}/early{number}", os.urandom(100_000)))

    # SeaweedFS makes volumes during the first puts that come together, and fails some of those.
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(warm_up, range(WARMING_OBJECTS)))
    return server


@contextmanager
def chunkserver(program: str, root: Path, *flags: str) -> Iterator[Endpoint]:
    """6+2 over eight emulated drives."""
    drives = [root / f"drive{number}" for number in range(8)]
    common.output_of(program, "format", "--emulate", *drives)
    keys = root / "keys.toml"
    keys.touch(mode=0o600)
    keys.write_text(common.output_of(program, "s3-key", "--role", "admin"))
    [key] = tomllib.loads(keys.read_text())["key"]
    port, grpc_port = free_ports(2)
    grpc = f"127.0.0.1:{grpc_port}"
    command = [program, "serve", "--listen", grpc, "--s3-keys-file", keys]
    command += flags
    with running([*command, "--s3-listen", f"127.0.0.1:{port}", *drives], root) as pid:
        access = key["access_key"], key["secret_key"]
        yield with_bucket(Endpoint(port, pid, *access, f"http://{grpc}"))


def encrypting(program: str, root: Path) -> AbstractContextManager[Endpoint]:
    """chunkserver with a master key, so that it encrypts every object."""
    master = root / "master.key"
    master.touch(mode=0o600)
    master.write_text(secrets.token_hex(32))
    return chunkserver(program, root, "--encryption-key-file", str(master))


@contextmanager
def minio(program: str, root: Path, *flags: str) -> Iterator[Endpoint]:
    """6+2 over the eight directories d1 to d8."""
    [port], password = free_ports(1), secrets.token_hex(12)
    settings = {
        "MINIO_ROOT_USER": "bench",
        "MINIO_ROOT_PASSWORD": password,
        "MINIO_STORAGE_CLASS_STANDARD": "EC:2",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CI_CD": "on",  # Allows directories on the root filesystem.
    }
    command = [program, *flags, "--certs-dir", f"{root}/certs", "server", "--quiet"]
    command += ["--address", f"127.0.0.1:{port}", f"{root}/d{{1...8}}"]
    with running(command, root, settings) as pid:
        yield with_bucket(Endpoint(port, pid, "bench", password))


@contextmanager
def seaweedfs(program: str, root: Path) -> Iterator[Endpoint]:
    """One copy, with the master, the volume server, the filer and S3 in one process."""
    password = secrets.token_hex(12)
    keys = [{"accessKey": "bench", "secretKey": password}]
    user = {"name": "bench", "credentials": keys, "actions": ["Admin"]}
    (root / "s3.json").write_text(json.dumps({"identities": [user]}))
    parts = ["s3", "master", "volume", "filer"]
    flags = [f"-{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = free_ports(len(flags))
    command = [program, "server", "-s3", f"-s3.config={root}/s3.json", f"-dir={root}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-volume.max=64"]
    command += [f"-{part}.localSocket={root}/{part}.sock" for part in ("s3", "filer")]
    command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
    with running(command, root) as pid:
        yield with_bucket(Endpoint(ports[0], pid, "bench", password))


@contextmanager
def garage(program: str, root: Path) -> Iterator[Endpoint]:
    """One copy, on one node."""
    port, rpc_port = free_ports(2)
    config = root / "garage.toml"
    config.write_text(f"""
        metadata_dir = {json.dumps(str(root / "meta"))}
        data_dir = {json.dumps(str(root / "data"))}
        replication_factor = 1
        rpc_bind_addr = "127.0.0.1:{rpc_port}"
        rpc_public_addr = "127.0.0.1:{rpc_port}"
        rpc_secret = "{secrets.token_hex(32)}"
        s3_api = {{ s3_region = "{REGION}", api_bind_addr = "127.0.0.1:{port}" }}
    """)
    command = [program, "-c", config]
    with running([*command, "server"], root) as pid:
        server = Endpoint(
            port, pid, f"GK{secrets.token_hex(12)}", secrets.token_hex(32)
        )
        when_up(server.connect).close()
        node = common.output_of(*command, "node", "id", "-q").partition("@")[0]
        for words in (
            f"layout assign -z bench -c 1T {node}",
            "layout apply --version 1",
            f"key import --yes {server.access_key} {server.secret_key}",
            f"key allow --create-bucket {server.access_key}",
        ):
            common.output_of(*command, *words.split())
        yield with_bucket(server)
