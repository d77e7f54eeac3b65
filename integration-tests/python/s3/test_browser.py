"""Headless Chromium against the binary in $CHUNKSERVER, from a page of another origin."""

import contextlib
import http.server
import json
import os
import pathlib
import queue
import signal
import subprocess
import tempfile
import threading
import unittest

import boto3
from botocore.config import Config

# As markup, this adds an element and runs a script.
MARKUP = "\"'><img id=injected src=x onerror=document.title='ran'>"
CHROMIUM = [
    "chromium",
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # It does not start as root with its sandbox.
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]

# An application. It reports how each of its steps went.
APPLICATION = """<!doctype html><iframe name=frame></iframe>
<form method=post enctype=multipart/form-data target=frame></form>
<script type=module>
const given = await (await fetch("/given")).json();
const frame = document.querySelector("iframe");
const form = document.querySelector("form");
const input = properties => form.appendChild(Object.assign(document.createElement("input"), properties));
const put = url => fetch(url, {method: "PUT", body: "by URL", headers: {"Content-Type": "text/x-test"}});
const steps = {
  async form() {
    form.action = given.form.url;
    for (const [name, value] of Object.entries(given.form.fields)) input({type: "hidden", name, value});
    const chosen = new DataTransfer();
    chosen.items.add(new File(["by form\\r\\n".repeat(300000)], "größe; 1.txt"));
    input({type: "file", name: "file"}).files = chosen.files;
    input({type: "submit", name: "send", value: "Send"}).click();
    await new Promise(loaded => frame.onload = loaded);
    return new URL(frame.contentWindow.location).searchParams.get("key");
  },
  presigned: async () => (await put(given.presigned)).headers.get("ETag"),
  withoutRules: async () => (await put(given.withoutRules)).status,
  public: async () => (await fetch(given.public)).text(),
  private: async () => (await fetch(given.private)).status,
  usersPage() {
    frame.src = given.usersPage;
    return new Promise(told => onmessage = message => told(message.data));
  },
};
const report = {};
for (const [name, step] of Object.entries(steps)) report[name] = await step().catch(error => error.name);
await fetch("/report", {method: "POST", body: JSON.stringify(report)});
</script>"""

# A user's object. Its script runs, and tries to get at the status page.
USERS_PAGE = """<!doctype html><iframe></iframe><script type=module>
const frame = document.querySelector("iframe");
frame.src = "STATUS";
await new Promise(loaded => frame.onload = loaded);
const tries = [async () => (await fetch("STATUS")).text(), async () => frame.contentWindow.document.title];
parent.postMessage(await Promise.all(tries.map(attempt => attempt().catch(error => error.name))), "*");
</script>"""


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"/": APPLICATION, "/given": json.dumps(self.server.given)}.get(self.path, "done"))

    def do_POST(self):
        self.server.reports.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.reply("")

    def reply(self, text):
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Browser(unittest.TestCase):
    def setUp(self):
        self.directory = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        binary = os.environ["CHUNKSERVER"]
        drives = [f"{MARKUP}{number}" for number in range(8)]
        subprocess.run([binary, "format", "--emulate", *drives], cwd=self.directory, capture_output=True, check=True)
        keys = self.directory / "keys"
        keys.touch(mode=0o600)
        keys.write_text("[[key]]\naccess_key = 'a'\nsecret_key = 'b'\nrole = 'admin'")
        flags = [f"--{name}=127.0.0.1:0" for name in ("listen", "s3-listen", "metrics-listen")]
        command = [binary, "serve", *flags, "--s3-keys-file=keys", "--log-level=error", *drives]
        server = self.enterContext(subprocess.Popen(command, cwd=self.directory, stdout=subprocess.PIPE, text=True))
        self.addCleanup(server.kill)
        urls = dict(server.stdout.readline().strip().split(" on ") for _ in flags)
        self.url, self.status_page = urls["s3"], urls["metrics"]
        config = Config(signature_version="s3v4", region_name="us-east-1")
        self.s3 = boto3.client(
            "s3", endpoint_url=self.url, aws_access_key_id="a", aws_secret_access_key="b", config=config
        )
        self.s3.create_bucket(Bucket="box")

    def open(self, *arguments):
        """Starts a browser, which ends with the test."""
        command = [*CHROMIUM, f"--user-data-dir={self.directory}/profile", *arguments]
        browser = self.enterContext(
            subprocess.Popen(
                command,
                env=os.environ | {"HOME": str(self.directory)},
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,
            )
        )

        def end():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(browser.pid, signal.SIGKILL)

        self.addCleanup(end)
        return browser

    def share(self, origin):
        self.s3.delete_public_access_block(Bucket="box")
        public = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::box/public/*"}
        self.s3.put_bucket_policy(Bucket="box", Policy=json.dumps({"Statement": [public]}))
        rule = {
            "AllowedOrigins": [origin],
            "AllowedMethods": ["GET", "PUT"],
            "AllowedHeaders": ["*"],
            "ExposeHeaders": ["ETag"],
        }
        self.s3.put_bucket_cors(Bucket="box", CORSConfiguration={"CORSRules": [rule]})

    def test_a_page_of_another_origin_uploads_and_reads(self):
        site = self.enterContext(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site))
        origin = f"http://127.0.0.1:{site.server_port}"
        self.share(origin)
        self.s3.create_bucket(Bucket="closed")
        for key in ("public/a", "private"):
            self.s3.put_object(Bucket="box", Key=key, Body=key)
        page = USERS_PAGE.replace("STATUS", self.status_page)
        self.s3.put_object(Bucket="box", Key="public/page", Body=page, ContentType="text/html")
        fields = {"success_action_redirect": f"{origin}/done"}
        conditions = [dict(fields), ["content-length-range", 1, 2_700_000]]
        site.reports = queue.Queue()
        site.given = {
            "form": self.s3.generate_presigned_post("box", "up/${filename}", fields, conditions),
            "presigned": self.s3.generate_presigned_url("put_object", {"Bucket": "box", "Key": "put"}),
            "withoutRules": self.s3.generate_presigned_url("put_object", {"Bucket": "closed", "Key": "put"}),
            "public": f"{self.url}/box/public/a",
            "private": f"{self.url}/box/private",
            "usersPage": f"{self.url}/box/public/page",
        }
        threading.Thread(target=site.serve_forever, daemon=True).start()
        self.addCleanup(site.shutdown)

        # Without a port for debugging, it would end once the page has loaded.
        self.open("--remote-debugging-port=0", origin)
        report = site.reports.get(timeout=300)
        put = self.s3.get_object(Bucket="box", Key="put")
        expected = {
            "form": "up/größe; 1.txt",
            "presigned": put["ETag"],
            "withoutRules": "TypeError",
            "public": "public/a",
            "private": 403,
            "usersPage": ["TypeError", "SecurityError"],
        }
        self.assertEqual(report, expected)
        self.assertEqual((put["Body"].read(), put["ContentType"]), (b"by URL", "text/x-test"))
        posted = self.s3.get_object(Bucket="box", Key=report["form"])["Body"].read()
        self.assertTrue(posted == b"by form\r\n" * 300_000)
        self.assertEqual(self.s3.list_objects_v2(Bucket="closed")["KeyCount"], 0)

    def test_no_name_becomes_markup_on_the_status_page(self):
        self.s3.put_object(Bucket="box", Key=MARKUP, Body=MARKUP, ContentType="text/html", Metadata={"a": MARKUP})
        self.s3.put_bucket_tagging(Bucket="box", Tagging={"TagSet": [{"Key": MARKUP, "Value": MARKUP}]})
        page, _ = self.open("--dump-dom", self.status_page).communicate(timeout=300)
        # The page shows the drives' names, as text.
        self.assertIn("&lt;img id=injected", page)
        self.assertNotIn('id="injected"', page)
        self.assertIn("<title>chunkserver on ", page)
