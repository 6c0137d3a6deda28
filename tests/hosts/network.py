"""Hosts that are really apart, on one machine: Linux namespaces, joined by a bridge that has no route out.

Each host has its own address, name, processes, home, temporary folder and shared memory. The bridge is in a namespace
too, so the machine's own network is neither changed nor reachable. A namespace lives as long as its first process,
which reads a pipe from this one, so nothing outlives a test that is killed.
"""

import contextlib
import json
import os
import pathlib
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile

import psutil

ROOT = pathlib.Path(__file__).parents[2]
HEAD, *OTHERS = NAMES = ("head-node", "node-1", "node-2")
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(NAMES, 1)}
SWITCH_VARIABLE = "FLOWRL_TEST_SWITCH"
"""On every host, the path of the bridge's namespace."""

START_HEAD, START_OTHER = "ray start --head --port 6379", "ray start --address head-node:6379"
"""The manual's recipe."""

CLUSTER = START_OTHER.split()[-1]
PATH = os.pathsep.join([str(pathlib.Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
_TOOLS = ("unshare", "nsenter", "mount", "ip", "tc")
_UNSHARE = ("unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child")


def why_no_hosts():
    """Why this machine cannot make them, or None."""
    if missing := [tool for tool in _TOOLS if shutil.which(tool, path=PATH) is None]:
        return f"separate hosts need Linux with util-linux and iproute2, and {', '.join(missing)} is not installed"
    probe = "mount -t proc proc /proc; ip link add name br0 type bridge; ip link add name v0 type veth peer name v1"
    done = subprocess.run([*_UNSHARE, "sh", "-ec", probe], env={"PATH": PATH}, capture_output=True, text=True)
    return f"separate hosts need root's right to make namespaces: {done.stderr.strip()}" if done.returncode else None


def on_switch(command, switch=None):
    """Runs a command where the bridge is. Its port to a host has that host's name. On a host, leave `switch` out."""
    entering = ["nsenter", f"--net={switch or os.environ[SWITCH_VARIABLE]}"]
    return subprocess.check_output([*entering, *command.split()], env={"PATH": PATH}, text=True)


def cut(host, switch=None):
    """Pulls a host's cable. Its processes go on, and nobody's connection to it is refused or reset."""
    on_switch(f"ip link set {host} down", switch)


@contextlib.contextmanager
def slowed(host, bits_per_s):
    """Limits the rate at which a host receives. It gives a function that says how often that has held a packet up."""
    on_switch(f"tc qdisc add dev {host} root tbf rate {bits_per_s}bit burst 16kb latency 2s")
    try:
        yield lambda: json.loads(on_switch(f"tc -json -stats qdisc show dev {host}"))[0]["overlimits"]
    finally:
        on_switch(f"tc qdisc del dev {host} root")


class Hosts:
    """Three hosts. Only the head sees `driver_folder` and the tests' code.

    Attributes:
        switch: The path of the bridge's namespace, in this process.
    """

    def __init__(self, driver_folder, cleanup):
        self.driver_folder, self._cleanup = driver_folder, cleanup
        # Ray's sockets need a short path.
        folder = pathlib.Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hosts", dir="/tmp")))
        self._own = own = folder / "own"
        own.mkdir()
        (folder / "switch").touch()
        (folder / "token").write_text(secrets.token_hex(32))
        listed = {"localhost": "127.0.0.1", **ADDRESSES}
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in listed.items()))
        self._env = {
            "PATH": PATH,
            "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'plans'}",
            "OPENBLAS_NUM_THREADS": "1",
            SWITCH_VARIABLE: str(folder / "switch"),
            **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(own)),
            "RAY_worker_niceness": "0",  # The hosts share cores, so Ray's lower priority would starve the actors.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        self.switch = f"/proc/{self._make(['ip link add name br0 type bridge', 'ip link set br0 up'])}/ns/net"
        self._first_processes = {}
        for name in NAMES:
            hidden = [own, "/dev/shm", *([] if name == HEAD else [driver_folder, ROOT / "tests"])]
            self._first_processes[name] = pid = self._make(
                [
                    f"mount --bind {self.switch} {folder}/switch",
                    "mount -t proc proc /proc",
                    f"mount --bind {folder}/hosts /etc/hosts",
                    *(f"mount -t tmpfs tmpfs {shlex.quote(str(path))}" for path in hidden),
                    f"echo {name} > /proc/sys/kernel/hostname",
                    f"echo '{{}}' > {own}/ray_bootstrap_config.yaml",  # With this file, Ray asks no cloud for its name.
                ]
            )
            on_switch(f"ip link add name {name} master br0 up type veth peer name eth0 netns {pid}", self.switch)
            self.run(
                name, "sh", "-ec", f"ip link set lo up; ip addr add {ADDRESSES[name]}/24 dev eth0; ip link set eth0 up"
            )

    def start_ray(self, *options):
        """Follows the manual. Every node gets these options.

        Each has one of the resource `learner` and eight of its own name, and all but the head have one of `apart`.
        """
        for name in NAMES:
            command = (START_HEAD if name == HEAD else START_OTHER).split()
            resources = f'{{"learner": 1, "{name}": 8, "apart": {int(name != HEAD)}}}'
            own = ["--node-ip-address", ADDRESSES[name], "--resources", resources]
            self.run(name, *command, *own, "--num-cpus", "3", "--object-store-memory", "300000000", *options)

    def run(self, host, *command, timeout_s=600):
        """What a command printed. It must succeed."""
        with tempfile.TemporaryFile("w+") as output:  # Not a pipe, which Ray's own processes would keep open.
            try:
                status = self.start(host, *command, output=output).wait(timeout_s)
            except subprocess.TimeoutExpired:
                status = "none in time"
            output.seek(0)
            printed = output.read()
        assert status == 0, f"{shlex.join(command)} on {host} has the status {status}:\n{printed}"
        return printed

    def observe(self, scenario, *arguments):
        """What a function of `scenarios` returns on the head."""
        self.run(HEAD, "python", "-m", "tests.hosts.scenarios", scenario, *map(str, arguments))
        return json.loads((self.driver_folder / "notes.json").read_text())

    def start(self, host, *command, output):
        """Starts a command. Its own process, which takes signals, is the only child of the one returned."""
        entering = ["nsenter", f"--target={self._first_processes[host]}", "--net", "--mount", "--uts", "--ipc", "--pid"]
        folder = self.driver_folder if host == HEAD else self._own
        process = subprocess.Popen(
            [*entering, "env", f"--chdir={folder}", *command],
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        self._cleanup.callback(_end, process)
        return process

    def _make(self, commands):
        """Runs these in new namespaces, and returns the id of the process that holds those."""
        script = "; ".join([*commands, "echo ready", "cat", "exit"])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        holder = subprocess.Popen([*_UNSHARE, "sh", "-ec", script], env={"PATH": PATH}, text=True, **pipes)
        self._cleanup.enter_context(holder)  # Closing the pipe ends it, and the kernel then ends all in its namespace.
        assert (line := holder.stdout.readline()) == "ready\n", line
        (first,) = psutil.Process(holder.pid).children()
        return first.pid


@contextlib.contextmanager
def separate_hosts(driver_folder):
    with contextlib.ExitStack() as cleanup:
        yield Hosts(driver_folder, cleanup)


def _end(process):
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children():
                child.kill()
        process.wait()
