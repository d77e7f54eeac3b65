"""The binary in $CHUNKSERVER: its memory under a crowd, and its names for lost objects."""

import io
import json
import os
import pathlib
import re
import resource
import signal
import socket
import subprocess
import tempfile
import time
import unittest

import boto3
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

MIB = 1 << 20
BUDGET = 320 * MIB
CLIENTS = 1000


class Signer(S3SigV4Auth):
    """Signs the x-amz-content-sha256 that it is given."""

    _modify_request_before_signing = SigV4Auth._modify_request_before_signing


class Server(unittest.TestCase):
    def setUp(self):
        self.directory = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.drives = [f"drive-{number}" for number in range(8)]
        self.command("format", "--emulate", "--zones", "64", "--zone-size", "32MiB", *self.drives)
        (self.directory / "keys").touch(mode=0o600)
        (self.directory / "keys").write_text("[[key]]\naccess_key = 'a'\nsecret_key = 'b'\nrole = 'admin'")
        self.start()
        self.s3.create_bucket(Bucket="box")

    def command(self, *arguments, status=0):
        ran = subprocess.run(
            [os.environ["CHUNKSERVER"], *arguments],
            cwd=self.directory,
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(ran.returncode, status, ran.stderr)
        return ran.stdout

    def start(self, *more):
        flags = f"--listen 127.0.0.1:0 --s3-listen 127.0.0.1:0 --s3-keys-file keys --memory-budget {BUDGET} --log-level error"
        command = [os.environ["CHUNKSERVER"], "serve", *flags.split(), *more, *self.drives]
        self.server = self.enterContext(
            subprocess.Popen(command, cwd=self.directory, stdout=subprocess.PIPE, text=True)
        )
        self.addCleanup(self.server.kill)
        self.grpc, self.url = (self.server.stdout.readline().split()[-1] for _ in range(2))
        config = Config(signature_version="s3v4", read_timeout=300, retries={"total_max_attempts": 1})
        self.s3 = boto3.client(
            "s3", endpoint_url=self.url, aws_access_key_id="a", aws_secret_access_key="b", config=config
        )

    def stop(self):
        self.server.terminate()
        self.assertEqual(self.server.wait(), 0)

    def peak(self):
        status = pathlib.Path(f"/proc/{self.server.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    def head(self, method, path, headers, is_signed=True):
        host = self.url.removeprefix("http://")
        request = AWSRequest(
            method, self.url + path, {"Host": host, "X-Amz-Content-SHA256": "UNSIGNED-PAYLOAD", **headers}
        )
        if is_signed:
            Signer(Credentials("a", "b"), "s3", "us-east-1").add_auth(request)
        lines = [
            f"{method} {path} HTTP/1.1",
            *(f"{name}: {value}" for name, value in request.headers.items()),
        ]
        return ("\r\n".join(lines) + "\r\n\r\n").encode()

    def crowd(self, requests):
        """Sends as much of each request as the server takes, and reads no reply."""
        _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
        unsent = {}
        for number in range(CLIENTS):
            client = self.enterContext(socket.socket())
            for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                client.setsockopt(socket.SOL_SOCKET, buffer, 64 << 10)
            client.connect(("127.0.0.1", int(self.url.rsplit(":", 1)[1])))
            client.setblocking(False)
            unsent[client] = memoryview(requests[number % len(requests)])
        clients, moved = list(unsent), time.monotonic()
        while time.monotonic() - moved < 2:
            for client, rest in unsent.items():
                try:
                    if rest:
                        unsent[client], moved = rest[client.send(rest) :], time.monotonic()
                except BlockingIOError:
                    pass
                except ConnectionError:
                    unsent[client] = b""
            time.sleep(0.01)
        return clients

    def assert_serves_within_budget(self, idle):
        body = os.urandom(3 * MIB)
        self.s3.put_object(Bucket="box", Key="other", Body=body)
        self.assertEqual(self.s3.get_object(Bucket="box", Key="other")["Body"].read(), body)
        grown = self.peak() - idle
        print(f"\n{self._testMethodName}: grew by {grown // MIB} MiB")
        self.assertLessEqual(grown, BUDGET * 5 // 4)

    def test_slow_writers_and_readers_stay_within_the_budget(self):
        idle = self.peak()
        self.s3.put_object(Bucket="box", Key="whole", Body=os.urandom(20 * MIB))
        self.s3.upload_fileobj(io.BytesIO(os.urandom(30 * MIB)), "box", "parts")
        put = self.head("PUT", "/box/slow", {"Content-Length": str(MIB + 1)}) + bytes(MIB)
        fields = self.s3.generate_presigned_post("box", "form")["fields"] | {"file": "\0" * MIB}
        part = '\r\n--x\r\nContent-Disposition: form-data; name="{}"\r\n\r\n{}'
        form = ("".join(part.format(*field) for field in fields.items()) + "\r\n--x--").encode()
        headers = {"Content-Length": str(len(form) + 1), "Content-Type": "multipart/form-data; boundary=x"}
        post = self.head("POST", "/box", headers, is_signed=False) + form
        clients = self.crowd(
            [put, self.head("GET", "/box/whole", {}), post, self.head("GET", "/box/parts", {})]
        )
        self.assert_serves_within_budget(idle)
        for client in clients[:8]:
            client.settimeout(300)
            client.send(b"\0" if clients.index(client) % 2 == 0 else b"")
            self.assertEqual(client.recv(12), b"HTTP/1.1 204" if clients.index(client) % 4 == 2 else b"HTTP/1.1 200")

    def test_oversized_chunks_forms_and_xml_stay_within_the_budget(self):
        idle, requests = self.peak(), []
        chunked = {
            "Content-Length": str(17 * MIB),
            "Content-Encoding": "aws-chunked",
            "X-Amz-Decoded-Content-Length": str(MIB),
            "X-Amz-Content-SHA256": "STREAMING-AWS4-HMAC-SHA256-PAYLOAD",
        }
        form = {"Content-Length": str(1 << 30), "Content-Type": "multipart/form-data; boundary=x"}
        xml = b"<Delete>" + b"<Object><Key>a</Key></Object>" * 30_000 + b" " * (3 * MIB) + b"</Delete>"
        for method, path, headers, body in [
            ("PUT", "/box/a", chunked, b"1000000;chunk-signature=" + b"0" * 64 + b"\r\n" + bytes(8 * MIB)),
            ("PUT", "/box/a", chunked, b"7fffffff;chunk-signature=" + b"0" * 64 + b"\r\n" + bytes(8 * MIB)),
            ("PUT", "/box/a", chunked, b"0\r\n" + b"x" * (8 * MIB)),
            (
                "POST",
                "/box",
                form,
                b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + bytes(8 * MIB),
            ),
            ("POST", "/box", form, b'--x\r\nContent-Disposition: form-data; name="key"\r\n\r\n' + bytes(8 * MIB)),
            ("POST", "/box?delete", {"Content-Length": str(19 * MIB)}, xml * 2),
            ("POST", "/box?delete", {"Content-Length": str(len(xml))}, xml[:-1]),
            ("POST", "/box?delete", {"Content-Length": str(len(xml))}, xml),
        ]:
            requests += [self.head(method, path, headers, is_signed) + body for is_signed in (True, False)]
        self.crowd(requests)
        self.assert_serves_within_budget(idle)

    def test_lost_objects_are_named_and_the_others_are_salvaged_whole(self):
        body, mark = os.urandom(20 * MIB), b"\xa5" * 4096
        self.s3.upload_fileobj(io.BytesIO(body), "box", "dir/parts")
        self.s3.put_object(Bucket="box", Key="dir/doomed", Body=mark * 1024)
        self.stop()
        for drive in self.drives:
            with open(self.directory / drive, "r+b") as file:
                for offset in data_blocks(file.fileno()):
                    if os.pread(file.fileno(), 4096, offset) == mark:
                        os.pwrite(file.fileno(), b"\0", offset)

        name = "s3://box/dir/doomed"
        for command in (["check"], ["salvage", "--to", "out"]):
            self.assertEqual(
                json.loads(self.command(*command, "--json", *self.drives, status=1))["lost_chunks"], [name]
            )
        lines = (self.directory / "out/manifest.jsonl").read_text().splitlines()
        files = {entry["key"]: entry.get("file") for entry in map(json.loads, lines)}
        self.assertEqual(set(files), {name, "s3://box/dir/parts"})
        self.assertEqual((self.directory / "out" / files["s3://box/dir/parts"]).read_bytes(), body)

        self.start()
        server = ["--server", self.grpc]
        self.assertIn(name, self.command("scrub", "--wait", *server, status=1))
        self.assertIn(name, self.command("status", *server))
        for prefix, listed in [("", [name]), ("s3://box/dir/", [name]), ("s3://other", [])]:
            self.assertEqual(self.command("ls", "--lost", prefix, *server).splitlines(), listed)
        self.assertEqual(self.command("ls", *server), "")
        self.s3.delete_object(Bucket="box", Key="dir/doomed")
        self.assertEqual(self.command("ls", "--lost", *server), "")

    def test_encrypted_objects_outlast_a_rotation_and_are_salvaged_with_their_keys(self):
        old, new, of_client = (os.urandom(32) for _ in range(3))
        body = os.urandom(9 * MIB)
        theirs = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": of_client}
        flag = ["--encryption-key-file", "master"]
        master = self.directory / "master"
        master.touch(mode=0o600)

        def write_keys(*keys):
            master.write_text("\n".join(key.hex() for key in keys))

        def restart_with(key):
            self.stop()
            write_keys(key)
            self.start(*flag)

        restart_with(old)
        self.s3.upload_fileobj(io.BytesIO(body), "box", "ours")
        self.s3.upload_fileobj(io.BytesIO(body), "box", "theirs", ExtraArgs=theirs)
        self.assertEqual(self.s3.get_object(Bucket="box", Key="theirs", **theirs)["Body"].read(), body)

        restart_with(new)
        with self.assertRaisesRegex(ClientError, "needs the master key"):
            self.s3.put_object(Bucket="box", Key="refused")
        self.assertIn("needs the master key", self.command("status", "--server", self.grpc))
        write_keys(old, new)
        self.server.send_signal(signal.SIGHUP)
        while "needs the master key" in self.command("status", "--server", self.grpc):
            time.sleep(0.2)
        restart_with(new)
        self.assertEqual(self.s3.get_object(Bucket="box", Key="ours")["Body"].read(), body)
        self.stop()

        report = json.loads(self.command("salvage", "--to", "none", "--json", *self.drives, status=1))
        self.assertEqual(report["lost_chunks"], ["s3://box/ours", "s3://box/theirs"])
        write_keys(new, of_client)
        self.command("salvage", "--to", "out", *flag, *self.drives)
        lines = (self.directory / "out/manifest.jsonl").read_text().splitlines()
        ours, theirs = map(json.loads, lines)
        self.assertEqual(ours["crc32c"], theirs["crc32c"])
        for entry in (ours, theirs):
            self.assertEqual((self.directory / "out" / entry["file"]).read_bytes(), body)


def data_blocks(descriptor):
    """The offsets of a sparse file's blocks that are not holes."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError:
            return
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield from range(start, end, 4096)
