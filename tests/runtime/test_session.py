import http.server
import ipaddress
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from flowrl import ConfigError, RayExecutor
from flowrl.runtime.address import check_answers, same_address
from tests.runtime.apart import environment, observe
from tests.runtime.toys import survivors

pytestmark = pytest.mark.timeout(700)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Two runs, one after the other, in a process with a fresh home and a TMPDIR too long for Ray's sockets."""
    folder = tmp_path_factory.mktemp("embedded")
    long = folder / ("long" * 20)
    long.mkdir()
    return observe("embedded_scenario", folder, TMPDIR=str(long))


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_every_socket_and_connection_is_on_loopback(seen):
    assert seen["listening"]
    assert seen["peers"]
    assert [ip for ip in seen["listening"] + seen["peers"] if not is_loopback(ip)] == []


def test_the_dashboard_never_starts(seen):
    assert any("raylet" in command for command in seen["commands"])
    assert [command for command in seen["commands"] if "dashboard.py" in command or "Head" in command] == []


def test_a_caller_with_another_token_is_refused(seen):
    status, message = seen["stranger"]
    assert status != 0
    assert "token" in message.lower()


def test_nothing_is_printed_even_when_an_actor_dies(seen):
    assert seen["printed"] == ""
    assert seen["after_a_death"] == 3
    assert len(seen["warnings"]) == 1
    assert "actors[0] was lost (its process ended" in seen["warnings"][0]


def test_a_run_leaves_no_process_or_thread(seen):
    assert seen["left_after_a_run"] == []


def test_a_failed_run_leaves_no_process_or_thread(seen):
    assert "ZeroDivisionError" in seen["error"]
    assert seen["left_after_an_error"] == []


def test_the_process_keeps_its_settings(seen):
    assert seen["sigterm_is_default"]
    assert seen["changed"] == []


def test_more_actors_than_cores_run_with_one_warning(seen):
    assert seen["crowd"] == 3
    assert len(seen["crowd_warnings"]) == 1
    assert "not all 3 crowd have a free core (there are 1 in all)" in seen["crowd_warnings"][0]


def test_a_killed_driver_leaves_no_process(tmp_path):
    code = (
        "import sys, flowrl; from tests.runtime.toys import Probe\n"
        "with flowrl.Actors(Probe, count=1) as actors: print(*actors.call_all('pid'), flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=environment(tmp_path), **pipes) as driver:
        actor = int(driver.stdout.readline())
        started = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    assert actor in [process.pid for process in started]
    assert survivors(started, timeout_s=30) == []


INTERRUPTED_START = """
import signal, threading, time, flowrl, ray
from ray._private import node, ray_constants

def init(**options):  # It starts nothing, and says what Ray would find half-way through its start.
    time.sleep(0.1)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.3)
    print("dashboard", node.Node.start_api_server is real, "outside", ray_constants.ENABLE_RAY_CLUSTER)

real, ray.init = node.Node.start_api_server, init
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    flowrl.RayExecutor().open()
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_during_the_start_does_not_let_the_dashboard_start(tmp_path):
    said = subprocess.check_output([sys.executable, "-c", INTERRUPTED_START], env=environment(tmp_path), text=True)
    assert said.splitlines() == ["dashboard False outside False", "interrupted"]


@pytest.mark.parametrize("address", ["head-node", "head:port", ":6379", "head:70000", "ray://head:10001"])
def test_a_malformed_address_is_refused_at_once(address):
    with pytest.raises(ConfigError, match="such as head-node:6379"):
        RayExecutor(address)


def test_an_address_where_nothing_listens_is_a_usage_error(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        code = f"import flowrl\ntry: flowrl.RayExecutor({address!r}).open()\nexcept flowrl.ConfigError as e: print(e)"
        said = subprocess.check_output([sys.executable, "-c", code], env=environment(tmp_path), text=True)
    assert said.startswith(f"no Ray cluster answers at {address} (Connection refused)")


def test_a_web_server_is_not_taken_for_a_cluster():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        answering = threading.Thread(target=server.handle_request)
        answering.start()
        with pytest.raises(ConfigError, match="is not a Ray cluster's head"):
            check_answers(f"127.0.0.1:{server.server_port}")
        answering.join()


def test_two_names_of_one_host_are_the_same_address():
    assert same_address("localhost:6379", "127.0.0.1:6379")
    assert not same_address("127.0.0.1:6379", "127.0.0.1:6380")
