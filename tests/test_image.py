"""The Dockerfile, built by buildah on a base from debootstrap, and run as the README says."""

import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.client import Client
from tests.support.processes import ROOT, Process, free_port, sdk_server

pytestmark = [pytest.mark.image, pytest.mark.timeout(1200)]

BASE_PACKAGES = "--include=python3,python3-venv,ca-certificates"
# The machine's own trust store, for a package index behind a private CA.
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def output_of(*command):
    env = os.environ | {"BUILDAH_ISOLATION": "chroot"}
    finished = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout.strip()


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("storage")
    storage = ["--root", tmp_path / "images", "--runroot", tmp_path / "run"]
    command = ["buildah", "--storage-driver", "vfs", *storage]
    yield command
    output_of(*command, "rm", "--all")
    output_of(*command, "rmi", "--all", "--force")


@pytest.fixture(scope="module")
def image(buildah, tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    output_of("debootstrap", "--variant=minbase", BASE_PACKAGES, "bookworm", directory)
    base = output_of(*buildah, "from", "scratch")
    output_of(*buildah, "add", base, directory, "/")
    output_of(*buildah, "config", "--env", "PATH=/usr/bin:/bin", base)
    output_of(*buildah, "commit", base, "base")
    options = ["--format", "docker", "--build-arg", "BASE_IMAGE=localhost/base", "--tag", "bridge"]
    trust = ["--volume", f"{CERTIFICATES}:{CERTIFICATES}:ro"]
    output_of(*buildah, "build", *options, *trust, "--file", "docker/Dockerfile", ".")
    return json.loads(output_of(*buildah, "inspect", "bridge"))["Docker"]["config"]


async def test_the_image_serves_a_default_python_server(buildah, image, launch, http):
    server, port = await launch(sdk_server("1.30.0", "http")), free_port()
    line = re.search(
        r"^docker run .*\) (serve .*)$", (ROOT / "README.md").read_text(), re.MULTILINE
    )
    arguments = shlex.split(line[1].replace(":8000", f":{server.port}"))

    container = output_of(
        *buildah, "from", "--add-host", "host.docker.internal:127.0.0.1", "bridge"
    )
    # Without an engine, the container shares this machine's network.
    settings = ["--env", "MCP_BRIDGE_HOST=127.0.0.1", "--env", f"MCP_BRIDGE_PORT={port}"]
    inside = [*buildah, "run", "--isolation", "chroot", *settings, container, "--"]
    running = await launch(Process([*inside, *image["Entrypoint"], *arguments], port))
    client = Client(http, running.url)
    assert [(await client.call("count")).text for _ in range(2)] == ["1", "2"]
    assert (await client.converse("ask")).text == "Ada"
    output_of(*inside, *image["Healthcheck"]["Test"][1:])

    *_, bridge = psutil.Process(running.pid).children(recursive=True)
    assert bridge.uids().real == 65532
    bridge.send_signal(signal.SIGTERM)
    assert await running.exit_status() == 0
    with pytest.raises(AssertionError, match="refused"):
        output_of(*inside, *image["Healthcheck"]["Test"][1:])


async def test_it_runs_read_only_and_stops_as_process_1(buildah, image, streamable, launch, http):
    root, port = output_of(*buildah, "mount", output_of(*buildah, "from", "bridge")), free_port()
    chroot = ["chroot", "--userspec", image["User"], root, "env", *image["Env"]]
    serve = [*image["Entrypoint"], "serve", streamable.url, "--host", "127.0.0.1", "--port", port]
    read_only = ["sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', root]
    command = ["unshare", "--mount", "--pid", "--fork", *read_only, *chroot, *serve, "--no-metrics"]
    running = await launch(Process(command, port))
    assert (await Client(http, running.url).converse("ask")).text == "Ada"

    (bridge,) = psutil.Process(running.pid).children()
    assert re.search(r"NSpid:.*\t1\n", Path(f"/proc/{bridge.pid}/status").read_text())
    assert os.statvfs(f"/proc/{bridge.pid}/root").f_flag & os.ST_RDONLY
    bridge.send_signal(signal.SIGTERM)
    assert await running.exit_status() == 0
    assert not streamable.sessions
