"""boto3 with its defaults, against the server that the AWS_ variables name."""

import hashlib
import io
import os
import socket
import ssl
import unittest
import urllib.parse
import urllib.request

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

MIB = 1 << 20


class Boto3(unittest.TestCase):
    def setUp(self):
        self.s3 = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
        self.bucket = "boto-" + os.urandom(4).hex()
        self.s3.create_bucket(Bucket=self.bucket)
        self.at = {"Bucket": self.bucket, "Key": "a b+c/ü%20&<"}

    def test_an_object_comes_back_with_its_md5_headers_and_tags(self):
        body = os.urandom(3 * MIB)
        given = {"ContentType": "text/x-test", "Metadata": {"owner": "a  b"}}
        self.s3.put_object(**self.at, Body=body, Tagging="a=1", **given)
        got = self.s3.get_object(**self.at)
        self.assertEqual(got["Body"].read(), body)
        self.assertEqual(got["ETag"], f'"{hashlib.md5(body).hexdigest()}"')
        self.assertEqual({name: got[name] for name in given}, given)
        self.assertNotIn("ContentEncoding", got)
        self.assertEqual(self.s3.get_object_tagging(**self.at)["TagSet"], [{"Key": "a", "Value": "1"}])
        for listing in (self.s3.list_objects, self.s3.list_objects_v2):
            self.assertEqual(listing(Bucket=self.bucket)["Contents"][0]["Key"], self.at["Key"])

    def test_managed_transfers_and_copies_work_with_every_checksum(self):
        body = os.urandom(17 * MIB)
        for extra in [{}] + [{"ChecksumAlgorithm": name} for name in ("SHA1", "SHA256")]:
            self.s3.upload_fileobj(io.BytesIO(body), **self.at, ExtraArgs=extra)
            self.s3.copy(self.at, self.bucket, "copy")
            copy = io.BytesIO()
            self.s3.download_fileobj(self.bucket, "copy", copy)
            self.assertEqual(copy.getvalue(), body)
            self.assertEqual(self.s3.get_object(**self.at)["Body"].read(), body)

    def test_a_refusal_reaches_a_client_that_is_still_sending(self):
        self.s3.put_object(**self.at)
        with self.assertRaisesRegex(ClientError, "PreconditionFailed"):
            self.s3.put_object(**self.at, Body=bytes(30 * MIB), IfNoneMatch="*")

    def test_presigned_urls_put_and_get(self):
        config = Config(signature_version="s3v4")
        s3 = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"], config=config)
        context = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE"))
        put = urllib.request.Request(s3.generate_presigned_url("put_object", self.at), b"text", method="PUT")
        urllib.request.urlopen(put, context=context).close()
        with urllib.request.urlopen(s3.generate_presigned_url("get_object", self.at), context=context) as got:
            self.assertEqual(got.read(), b"text")

    def test_an_empty_put_gets_100_continue_before_its_reply(self):
        """Without it, botocore 1.34 hangs in the next request on the connection."""
        config = Config(signature_version="s3v4")
        s3 = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"], config=config)
        url = urllib.parse.urlsplit(s3.generate_presigned_url("put_object", self.at))
        connection = self.enterContext(socket.create_connection((url.hostname, url.port), timeout=60))
        if url.scheme == "https":
            context = ssl.create_default_context(cafile=os.environ["AWS_CA_BUNDLE"])
            connection = self.enterContext(context.wrap_socket(connection, server_hostname=url.hostname))
        head = f"PUT {url.path}?{url.query} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: 0\r\n"
        head += "Expect: 100-continue\r\n"
        connection.sendall(f"{head}\r\n{head}Connection: close\r\n\r\n".encode())
        with connection.makefile("rb") as replies:
            statuses = [line.split()[1] for line in replies if line.startswith(b"HTTP/1.1")]
        self.assertEqual(statuses, [b"100", b"200", b"100", b"200"])

    def test_a_bucket_with_versions_is_emptied_and_deleted(self):
        bucket = boto3.resource("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"]).Bucket(self.bucket)
        bucket.Versioning().enable()
        for key in "aab":
            bucket.put_object(Key=key, Body=b"text")
        bucket.objects.delete()
        self.assertEqual(len(list(bucket.object_versions.all())), 5)
        bucket.object_versions.delete()
        bucket.delete()
        self.assertNotIn(self.bucket, [listed["Name"] for listed in self.s3.list_buckets()["Buckets"]])
