#!/usr/bin/python3
"""Stands in for systemctl on the hosts of `three-hosts`, which run no systemd.

It runs a service's own commands, with its user, environment, condition and restarts.
It ignores the sandbox, the limits and the order of units. The real systemctl enables units.
`systemctl boot` starts what is enabled.
"""

import os
import pwd
import select
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

REAL = ["/usr/lib/systemd/systemctl", "--root=/"]
UNITS = Path("/lib/systemd/system")
ENABLED = Path("/etc/systemd/system/multi-user.target.wants")
GENERATOR = Path("/lib/systemd/system-generators/postgresql-generator")
GENERATED = Path("/run/systemd/generator")
# Has a file for each active service. That of a daemon holds the id of its supervisor.
ACTIVE = Path("/run/active-units")
LOGS = Path("/var/log/units")


class Service:
    def __init__(self, name: str) -> None:
        self.name = name.removesuffix(".service")
        self.marker = ACTIVE / self.name
        self.notify_socket = Path("/run/systemd", f"{self.name}.notify")
        prefix, at, instance = self.name.partition("@")
        text = (UNITS / f"{prefix}{at}.service").read_text()
        text = text.replace("%i", instance).replace("%p", prefix)
        text = text.replace("%H", socket.gethostname())
        self.settings: dict[str, list[str]] = defaultdict(list)
        for line in text.splitlines():
            key, _, value = line.partition("=")
            self.settings[key].append(value)

    def setting(self, key: str, default: str = "") -> str:
        return (self.settings[key] or [default])[-1]

    def is_daemon(self) -> bool:
        return self.setting("Type") not in ("oneshot", "forking")

    def wanted(self) -> list["Service"]:
        links = GENERATED.glob(f"{self.name}.service.wants/*")
        return [Service(link.name) for link in links]

    def environment(self) -> dict[str, str]:
        lines = list(self.settings["Environment"])
        for name in self.settings["EnvironmentFile"]:
            file = Path(name.removeprefix("-"))
            if file.exists():
                lines += file.read_text().splitlines()
        lines = [line for line in lines if line and not line.startswith("#")]
        return dict(line.split("=", 1) for line in lines)

    def spawn(self, key: str) -> subprocess.Popen[bytes]:
        """Runs the command that the unit has under `key`."""
        user = pwd.getpwnam(self.setting("User", "root"))
        environment = self.environment()
        environment |= {"PATH": "/usr/sbin:/usr/bin", "HOME": user.pw_dir}
        environment["NOTIFY_SOCKET"] = str(self.notify_socket)
        command = []
        for word in shlex.split(self.setting(key).removeprefix("-")):
            command += environment[word[1:]].split() if word[0] == "$" else [word]
        for name in self.settings["StateDirectory"]:
            Path("/var/lib", name).mkdir(exist_ok=True)
            os.chown(Path("/var/lib", name), user.pw_uid, user.pw_gid)
        with (LOGS / self.name).open("a") as log:
            return subprocess.Popen(
                command,
                env=environment,
                cwd=self.setting("WorkingDirectory", "/"),
                user=user.pw_uid,
                group=user.pw_gid,
                extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
                umask=int(self.setting("UMask", "022"), 8),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def start(self, waits: bool) -> None:
        condition = Path(self.setting("ConditionPathExists", "/"))
        if not self.marker.exists() and condition.exists():
            if self.is_daemon():
                self.start_daemon(waits)
            elif self.spawn("ExecStart").wait() == 0:
                self.marker.touch()
        for service in self.wanted():
            service.start(waits)

    def start_daemon(self, waits: bool) -> None:
        supervisor = subprocess.Popen(
            [sys.argv[0], "supervise", self.name],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.marker.write_text(str(supervisor.pid))
        assert supervisor.stdout
        if waits and (answer := supervisor.stdout.readline()) != b"ready\n":
            sys.exit(f"{self.name} did not start: {answer.decode()}")

    def supervise(self) -> None:
        """Runs the daemon until SIGTERM, and says on stdout how its first start went."""
        daemon = None

        def terminate(*_: object) -> None:
            if daemon and daemon.returncode is None:
                os.kill(daemon.pid, signal.SIGTERM)
                os.waitpid(daemon.pid, 0)
            sys.exit()

        signal.signal(signal.SIGTERM, terminate)
        notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.notify_socket.unlink(missing_ok=True)
        notices.bind(str(self.notify_socket))
        self.notify_socket.chmod(0o666)
        try:
            while True:
                daemon = self.spawn("ExecStart")
                if self.setting("Type") != "notify":
                    answer_once("ready")
                exited = os.pidfd_open(daemon.pid)
                watched = [notices.fileno(), exited]
                while notices.fileno() in select.select(watched, [], [])[0]:
                    if b"READY=1" in notices.recv(4096):
                        answer_once("ready")
                os.close(exited)
                answer_once(f"it exited with {daemon.wait()}")
                if not self.restarts_after(daemon.returncode):
                    return
                time.sleep(float(self.setting("RestartSec", "0.1").removesuffix("s")))
        finally:
            self.marker.unlink()

    def restarts_after(self, status: int) -> bool:
        if str(status) in self.settings["RestartPreventExitStatus"]:
            return False
        rules = {"on-failure": status != 0, "on-abnormal": status < 0}
        return rules.get(self.setting("Restart"), False)

    def stop(self) -> None:
        for service in self.wanted():
            service.stop()
        if not self.marker.exists():
            return
        if self.is_daemon():
            supervisor = os.pidfd_open(int(self.marker.read_text()))
            signal.pidfd_send_signal(supervisor, signal.SIGTERM)
            select.select([supervisor], [], [])
        elif self.setting("ExecStop"):
            self.spawn("ExecStop").wait()
        self.marker.unlink(missing_ok=True)


def answer_once(line: str) -> None:
    """Tells the `systemctl start` that may still wait. Later lines go nowhere."""
    try:
        os.write(1, f"{line}\n".encode())
    except BrokenPipeError:
        pass


def generate() -> None:
    """Has Debian's generator say which clusters of PostgreSQL start with its service."""
    for link in GENERATED.glob("*/*"):
        link.unlink()
    if GENERATOR.exists():
        subprocess.run([GENERATOR, GENERATED], check=True)


def main(arguments: list[str]) -> int:
    if "show" in arguments:
        # invoke-rc.d looks for properties of masked or generated units. There are none here.
        return 0
    verb, *names = [word for word in arguments if not word.startswith("-")]
    waits = "--no-block" not in arguments
    match verb:
        case "boot":
            ACTIVE.mkdir()
            generate()
            for link in sorted(ENABLED.iterdir()):
                Service(link.name).start(waits=False)
        case "daemon-reload":
            generate()
        case "enable" | "is-enabled" | "preset":
            status = subprocess.call(REAL + [a for a in arguments if a != "--now"])
            if status != 0 or "--now" not in arguments:
                return status
            return main(["start", *names])
        case "is-active":
            is_active = names == ["sysinit.target"] or Service(names[0]).marker.exists()
            return 0 if is_active else 3
        case "start" | "stop" | "restart":
            for service in map(Service, names):
                if verb != "start":
                    service.stop()
                if verb != "stop":
                    service.start(waits)
        case "supervise":
            Service(names[0]).supervise()
        case _:
            sys.exit(f"the stand-in for systemctl has no {verb}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
