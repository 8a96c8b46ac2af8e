"""What becomes of a Ray that is newer than the tested ones, or that has changed."""

import socket
import sys

import pytest

pytestmark = pytest.mark.slow

# Ray is imported first, as a host program may do. No process of Ray's can start unless a change allows it.
PROGRAM = """
import socket, sys
import ray
from ray._private import services
from ray._private.authentication import authentication_utils
from ray._private.node import Node

def before_the_gcs_starts(action):
    start = Node.start_gcs_server
    Node.start_gcs_server = lambda node: (action(), start(node))

def also_starts(kind, *flags):
    before_the_gcs_starts(lambda: services.start_ray_process(["true", *flags], kind, fate_share=False))

start_process, services.start_ray_process = services.start_ray_process, lambda *_, **__: 1 / 0
{change}
from warptune.cli.main import main
main()
"""
MAY_START = "services.start_ray_process = start_process\n"


def tune(project, change, status):
    command = [sys.executable, "-c", PROGRAM.format(change=change)]
    return project.with_naps(geometries=1, steps=2).run("tune", "spec.py", command=command, status=status)[1]


def pretend_version(project, number):
    project.write(f"ray-{number}.dist-info/METADATA", f"Name: ray\nVersion: {number}\n")  # `-c` looks here first


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("del Node.start_api_server", "start_api_server"),
        ("authentication_utils.is_token_auth_enabled = lambda: False", "would ask for no token"),
        ("also_starts('telemetry')", "would start a telemetry process"),
        ("also_starts('gcs_server', '--node-ip-address=0.0.0.0')", "would listen on 0.0.0.0"),
        ("also_starts('gcs_server', '--renamed=127.0.0.1')", "would listen on an unknown address"),
        ("also_starts('raylet', '--node_ip_address=::1', '--new_agent_command=true')", "a new_agent process"),
    ],
)
def test_a_ray_that_could_not_be_kept_private_is_refused_before_it_starts(project, change, cause):
    err = tune(project, change, status=2)
    assert "cannot use Ray" in err and cause in err and "--address" in err and "Traceback" not in err


def test_a_ray_that_is_found_to_listen_on_the_network_is_ended(project):
    change = "from warptune.orchestrator.cluster.session import embedded\nlistening = embedded._listening\n"
    change += "embedded._listening = lambda some: {('::', port) for _, port in listening(some)}"
    assert "it listens on ::" in tune(project, MAY_START + change, status=2)


def test_a_newer_ray_whose_workers_listen_on_the_network_is_ended(project):
    pretend_version(project, "2.999.0")
    change = """
from warptune.orchestrator.cluster.session import embedded
listening = embedded._listening
def with_exposed_workers(some):
    found = listening(some)
    return found if embedded.psutil.Process() in some else {("::", port) for _, port in found}
embedded._listening = with_exposed_workers"""
    assert "it listens on ::" in tune(project, MAY_START + change, status=2)


def test_an_older_ray_is_refused(project):
    pretend_version(project, "2.48.0")
    assert "cannot use Ray 2.48.0: it is too old" in tune(project, "", status=2)


def test_a_newer_ray_gets_one_warning_and_its_probe_goes_nowhere(project):
    pretend_version(project, "2.999.0")
    with socket.create_server(("127.0.0.1", 0)) as server:
        probe = f"""
from concurrent.futures import ThreadPoolExecutor
def probe():
    for attempt in (socket.create_connection, socket.socket().connect_ex):
        try:
            attempt({server.getsockname()})
        except OSError as error:
            print(error, file=sys.stderr)
before_the_gcs_starts(lambda: (probe(), ThreadPoolExecutor().submit(probe).result()))"""
        err = tune(project, MAY_START + probe, status=0)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()

    assert err.count("no connection is made") == 4
    assert err.count("warning: Ray 2.999.0 is newer than the tested") == err.count("2.999") == 1
    assert len(project.trials()) == 2
