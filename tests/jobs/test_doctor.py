import http.server
import platform
import socket
import threading

import pytest

from srtslurm.errors import UserError
from srtslurm.jobs import doctor, registry, staging
from srtslurm.site.cluster import Cluster
from tests.jobs.builders import point
from tests.tools.registry import Registry

FOREIGN = "aarch64" if platform.machine() == "x86_64" else "x86_64"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """A real registry that holds team/engine as amd64, arm64 and both."""
    with Registry(tmp_path_factory.mktemp("registry")) as server:
        entries = [server.push_image("team/engine", name, architecture=name) for name in ("amd64", "arm64")]
        server.push_index("team/engine", "both", entries)
        yield server.host


@pytest.fixture
def examine(command, tmp_path, monkeypatch):
    """The findings for one point, by subject, on a Slurm that accepts anything."""
    monkeypatch.chdir(tmp_path)
    command("sbatch", "true")
    command("scontrol", "true")

    def run(cluster=None, **needs):
        return {each.subject: each for each in doctor.examine([point(**needs)], cluster or Cluster(), local=False)}

    return run


@pytest.mark.parametrize(
    ("image", "level", "text"),
    [
        ("{}/team/engine:both", "ok", "sha256:"),
        ("docker://me@{}#team/engine:arm64", "ok", "sha256:"),
        ("{}#team/engine:amd64", "error", "built for x86_64, and the nodes are aarch64"),
        ("{}/team/engine:nightly-0123abc", "error", "no nightly-0123abc in team/engine"),
        ("{}/team/other", "error", "no latest in team/other"),
    ],
)
def test_an_image_must_exist_for_the_nodes_architecture(examine, host, image, level, text):
    finding = examine(images=(image.format(host),), architecture="aarch64")[image.format(host)]
    assert (finding.level, text in finding.text) == (level, True), finding


def test_the_digest_found_is_the_registrys_own(host):
    image = registry.resolve(f"{host}/team/engine:both")
    assert registry.resolve(f"{host}/team/engine:gone@{image.digest}") == image


def test_a_registry_that_is_down_or_silent_leaves_the_image_unchecked(examine, monkeypatch):
    monkeypatch.setattr(doctor, "REGISTRY_DEADLINE_S", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        images = tuple(f"127.0.0.1:{port}/engine:1" for port in (free_port(), silent.getsockname()[1]))
        findings = examine(images=images)
    assert [findings[image].level for image in images] == ["unchecked", "unchecked"]


def test_a_public_image_is_asked_for_with_an_anonymous_token():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = self.path == "/token?scope=pull" or self.headers["Authorization"] == "Bearer anyone"
            self.send_response(200 if allowed and "private" not in self.path else 401)
            self.send_header("WWW-Authenticate", f'Bearer realm="http://{self.headers["Host"]}/token",scope="pull"')
            self.end_headers()
            self.wfile.write(b'{"token": "anyone", "manifests": [{"platform": {"architecture": "arm64"}}]}')

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        assert registry.resolve(f"127.0.0.1:{server.server_port}/public:1").architectures == {"aarch64"}
        with pytest.raises(registry.UncheckedError, match="private"):
            registry.resolve(f"127.0.0.1:{server.server_port}/private:1")
        server.shutdown()


@pytest.mark.parametrize(
    ("reference", "url", "tag"),
    [
        ("nginx", "https://registry-1.docker.io/v2/library/nginx", "latest"),
        ("lmsysorg/sglang:v0.5", "https://registry-1.docker.io/v2/lmsysorg/sglang", "v0.5"),
        ("nvcr.io#nvidia/a/b:1.2", "https://nvcr.io/v2/nvidia/a/b", "1.2"),
        ("hub.example:5000/a@sha256:ab", "https://hub.example:5000/v2/a", "sha256:ab"),
    ],
)
def test_spellings_of_a_reference(reference, url, tag):
    assert registry.locate(reference) == (url, tag)


def test_a_missing_path_is_an_error_unless_it_may_be_on_the_nodes(examine, tmp_path):
    findings = examine(paths={str(tmp_path): "mount", f"{tmp_path}/typo": "model", "/node-disk/model": "draft"})
    assert [findings[name].level for name in ("mount", "model", "draft")] == ["ok", "error", "unchecked"]


def test_the_login_nodes_programs_will_not_do_for_another_architecture(examine):
    findings = examine(binaries=("sh", "no-such-server"), architecture=FOREIGN)
    for subject in ("sh", "no-such-server", f"Python for {FOREIGN}"):
        assert findings[subject].level == "error"
        assert f"srtslurm setup --arch {FOREIGN}" in findings[subject].text


def test_slurms_word_on_the_architecture_beats_the_gpu_types(examine, command):
    command("scontrol", f"echo PartitionName=b Default=YES Nodes=n1 TotalNodes=1 Arch={platform.machine()}")
    assert {each.level for each in examine(binaries=("sh",), architecture=FOREIGN).values()} == {"ok"}


def test_a_missing_variable_stops_even_a_submission_without_preflight():
    with pytest.raises(UserError, match="NO_SUCH_TOKEN"):
        doctor.preflight([point(environment=("NO_SUCH_TOKEN",))], Cluster(), local=True, pack=False, skip=True)


def test_setup_links_to_conda_forges_nginx_and_not_to_its_wrapper(tmp_path, command):
    command("micromamba", "exit 1")
    packages = tmp_path / FOREIGN / "packages"
    programs = {"etcd": packages / "etcd/bin/etcd", "nginx": packages / "nginx/sbin/nginx"}
    for path in (*programs.values(), packages / "nginx/bin/nginx"):
        path.parent.mkdir(parents=True)
        path.touch()
    list(staging.stage_programs(Cluster(tools_dir=str(tmp_path)), FOREIGN))
    assert {link.name: link.readlink() for link in (tmp_path / FOREIGN / "bin").iterdir()} == programs
