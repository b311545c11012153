"""A real container registry on this machine, and a way to push a folder to it as an image."""

import gzip
import hashlib
import io
import json
import platform
import shutil
import socket
import subprocess
import tarfile
import urllib.request

from tests.conftest import unavailable
from tests.jobs.builders import until

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
CONFIG = "application/vnd.docker.container.image.v1+json"
LAYER = "application/vnd.docker.image.rootfs.diff.tar.gzip"
NATIVE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Registry:
    """Use it in a `with`. For a test cluster's nodes to reach it, `address` is that cluster's `login_address`."""

    def __init__(self, folder, address="127.0.0.1"):
        if not shutil.which("docker-registry"):
            unavailable("docker-registry is not installed")
        with socket.create_server((address, 0)) as probe:
            self._address = probe.getsockname()
        self.host = "{}:{}".format(*self._address)
        self._folder = folder
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def __enter__(self):
        self._folder.mkdir(exist_ok=True)
        storage = {"filesystem": {"rootdirectory": str(self._folder)}}
        config = self._folder / "config"
        config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": self.host}}))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._server = subprocess.Popen(["docker-registry", "serve", config], **quiet)
        until(self._is_listening)
        return self

    def __exit__(self, *_):
        self._server.terminate()
        self._server.wait()

    def push(self, name, tag, root=None, architecture=NATIVE):
        """Push an image whose one layer is the folder `root`, and return its digest."""
        return self.push_image(name, tag, root, architecture)["digest"]

    def push_image(self, name, tag, root=None, architecture=NATIVE):
        """The same, but return the image's entry for an index."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path in root.iterdir() if root else ():
                tar.add(path, path.name)
        layer = archive.getvalue()
        target = {"architecture": architecture, "os": "linux"}
        config = target | {"config": {}, "rootfs": {"type": "layers", "diff_ids": [digest_of(layer)]}}
        manifest = {
            "config": self._blob(name, json.dumps(config).encode(), CONFIG),
            "layers": [self._blob(name, gzip.compress(layer, 1), LAYER)],
        }
        return self._manifest(name, tag, MANIFEST, manifest) | {"platform": target}

    def push_index(self, name, tag, entries):
        return self._manifest(name, tag, INDEX, {"manifests": entries})["digest"]

    def _manifest(self, name, tag, kind, fields):
        body = json.dumps({"schemaVersion": 2, "mediaType": kind} | fields).encode()
        self._send("PUT", f"http://{self.host}/v2/{name}/manifests/{tag}", body, kind)
        return {"mediaType": kind, "digest": digest_of(body), "size": len(body)}

    def _blob(self, name, body, kind):
        location = self._send("POST", f"http://{self.host}/v2/{name}/blobs/uploads/")["Location"]
        self._send("PUT", f"{location}&digest={digest_of(body)}", body)
        return {"mediaType": kind, "digest": digest_of(body), "size": len(body)}

    def _send(self, method, url, body=b"", kind="application/octet-stream"):
        with self._open(urllib.request.Request(url, body, {"Content-Type": kind}, method=method)) as response:
            return response.headers

    def _is_listening(self):
        with socket.socket() as client:
            return client.connect_ex(self._address) == 0
