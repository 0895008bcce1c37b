"""An engine in memory, for speed and for injecting faults. It passes the contract suite.

Commands run on the host, in the folder that the container has at its workdir, so give it only
commands that stay there.
"""

import json
import os
import queue
import secrets
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from sandctl.engine.protocol import STDERR, STDOUT, Capabilities, Container, Details, Event, Request, Usage
from sandctl.errors import ContainerGone, EngineError, ImageError
from sandctl_policy.spec import BROWSER_PROGRAM


@dataclass
class _Entry:
    container: Container
    request: Request
    details: Details
    started_at: float = 0
    processes: list = field(default_factory=list)


class FakeEngine:
    address = "fake://"
    mounts_folders = True

    def __init__(self):
        self.before = lambda verb: None
        """Called ahead of each request; a test may raise from it."""
        self.updates_limits = True
        self.user = None
        self.traits = {}
        """Further capabilities."""
        self.contents = {}
        self.now = time.time
        self.runs_commands = True
        """Without this, every command succeeds at once."""
        self.deliver = lambda put, event: put(event)
        self.registry = {}
        self.volumes = _Volumes()
        self._images = {}
        self._entries = {}
        self._subscribers = []
        self._lock = threading.RLock()
        self.base = self.image()
        self.browser = self.image()

    def fresh_tag(self):
        return f"example.org/test:{secrets.token_hex(6)}"

    def restore(self, request, stored):
        """A container as it was saved. Its folders were copied, so they have new inodes."""
        folders = json.loads(request.labels["sandctl.folders"])
        folders = [folder | {"inode": os.stat(folder["path"]).st_ino} for folder in folders]
        container = Container(
            **stored | {"labels": request.labels | {"sandctl.folders": json.dumps(folders)}}
        )
        self._entries[container.id] = _Entry(
            container, request, Details(container.status, request.spec.limits)
        )

    def image(self, tag=None, image_id=None):
        tag = tag or self.fresh_tag()
        self._images[tag] = image_id or f"sha256:{secrets.token_hex(32)}"
        self._announce(None)
        return tag

    def tag(self, image, tag):
        self._images[tag] = self._id_of(image)
        self._announce(None)

    def _id_of(self, image):
        return self._images.get(image) or (image if image in self._images.values() else None)

    def kill(self, container_id):
        self._end(container_id, 137)

    def pause(self, container_id):
        self._change(container_id, status="paused")

    def capabilities(self):
        return Capabilities(self.updates_limits, user=self.user, **self.traits)

    def describe(self):
        return "a fake"

    def foreign(self, label):
        return []

    def containers(self, labels, *, stopped=True):
        self.before("containers")
        with self._lock:
            found = [
                e.container for e in self._entries.values() if stopped or e.container.status != "stopped"
            ]
        return [
            c for c in found if all(n in c.labels and v in (None, c.labels[n]) for n, v in labels.items())
        ]

    def inspect(self, container_id):
        self.before("inspect")
        entry = self._entry(container_id)
        return replace(entry.details, status=entry.container.status)

    def logs(self, container_id):
        return ""

    def create(self, request):
        self.before("create")
        request = self.volumes.provide(request)
        if not self._id_of(request.spec.image) or not all(os.path.exists(m.source) for m in request.mounts):
            raise EngineError("no such image or source")
        image_id = self._id_of(request.spec.image)
        container = Container(
            secrets.token_hex(32),
            request.name,
            "pending",
            "stopped",
            image_id,
            int(self.now()),
            dict(request.labels),
        )
        with self._lock:
            self._require_free(request.name, "pending")
            self._entries[container.id] = _Entry(container, request, Details("stopped", request.spec.limits))
        self._announce(container)
        return container

    def promote(self, container):
        self.before("promote")
        with self._lock:
            self._require_free(container.name, "current")
            self._change(container.id, phase="current")

    def demote(self, container):
        self.before("demote")
        self._change(container.id, phase="old")

    def start(self, container):
        self.before("start")
        entry = self._entry(container.id)
        entry.details, entry.started_at = Details("running", entry.details.limits), time.time()
        self._change(container.id, status="running")

    def stop(self, container):
        self.before("stop")
        self._end(container.id, 137)

    def update(self, container_id, limits):
        self.before("update")
        entry = self._entry(container_id)
        entry.details = replace(entry.details, limits=limits)
        self._announce(entry.container)

    def remove(self, container_id):
        self.before("remove")
        with suppress(ContainerGone), self._lock:
            self._end(container_id, 137)
            self._announce(self._entries.pop(container_id).container)

    def exec(self, container_id, argv, *, env=None, cwd=None, tty=False, user=None):
        self.before("exec")
        entry = self._entry(container_id)
        if entry.container.status != "running":
            raise EngineError("the container is not running")
        spec = entry.request.spec
        # No browser runs here, so waiting for one succeeds. Where nothing runs, only `check` can fail.
        if not self.runs_commands or argv[:-1] == [*BROWSER_PROGRAM, "wait"]:
            return _Finished(int(argv[-1] == "check" and "SICK" in spec.env))
        argv = [_on_host(word, entry.request.mounts) for word in argv]
        folder = next(
            (one.source for one in entry.request.mounts if one.target == spec.workdir), os.environ["HOME"]
        )
        process = _Process(argv, {"PATH": os.defpath, **spec.env, **(env or {})}, folder)
        entry.processes.append(process)
        return process

    def events(self):
        self.before("events")
        self._subscribers.append(subscriber := _Events())
        return subscriber

    def end_events(self):
        while self._subscribers:
            self._subscribers.pop().close()

    def image_id(self, name):
        self.before("image_id")
        return self._id_of(name)

    def image_content(self, image_id):
        return self.contents.get(image_id, image_id) if image_id in self._images.values() else None

    def pull(self, name, progress, platform=None):
        self.before("pull")
        if name not in self.registry:
            raise ImageError("not found")
        progress("Downloading")
        self._images[name] = self.registry[name]

    def build(self, folder, tag, progress, how=None):
        self.before("build")
        progress("Step 1")
        self.image(tag)

    def untag(self, name):
        self.before("untag")
        self._images.pop(name, None)
        return True

    def usage(self, container_id):
        self._entry(container_id)
        return Usage(time.process_time(), 2**20, 1)

    def audit(self, *, mend):
        pass

    def release(self, instance_id):
        return False

    def close(self):
        pass

    def _entry(self, container_id):
        if (entry := self._entries.get(container_id)) is None:
            raise ContainerGone(container_id)
        return entry

    def _require_free(self, name, phase):
        if any((e.container.name, e.container.phase) == (name, phase) for e in self._entries.values()):
            raise EngineError("the name is in use")

    def _change(self, container_id, **values):
        with self._lock:
            entry = self._entry(container_id)
            entry.container = replace(entry.container, **values)
        self._announce(entry.container)

    def _end(self, container_id, code):
        entry = self._entry(container_id)
        while entry.processes:
            entry.processes.pop().kill()
        if entry.container.status != "stopped":
            entry.details = Details("stopped", entry.details.limits, code, time.time() - entry.started_at)
            self._change(container_id, status="stopped")

    def _announce(self, container):
        for subscriber in self._subscribers:
            self.deliver(
                subscriber.queue.put, Event(container.id, container.labels) if container else Event(None, {})
            )


class _Volumes:
    def __init__(self):
        self._folders = {}

    def provide(self, request):
        mounts = list(request.mounts)
        for number, mount in enumerate(mounts):
            if not os.path.isabs(mount.source):
                folder = self._folders.get(request.volume) or tempfile.mkdtemp(dir=os.environ["HOME"])
                self._folders[request.volume] = folder
                os.makedirs(source := os.path.join(folder, mount.source), exist_ok=True)
                mounts[number] = replace(mount, source=source)
        return replace(request, mounts=mounts)

    def exists(self, volume):
        return volume in self._folders

    def remove(self, volume):
        self._folders.pop(volume, None)


def _on_host(word, mounts):
    return next(
        (m.source + word.removeprefix(m.target) for m in mounts if word.startswith(f"{m.target}/")), word
    )


class _Finished:
    take_socket = read = write = close_stdin = close = staticmethod(lambda *data: None)

    def __init__(self, code):
        self.exit_code = lambda: code


class _Events:
    def __init__(self):
        self.queue = queue.Queue()

    def __iter__(self):
        return iter(self.queue.get, None)

    def close(self):
        self.queue.put(None)


class _Process:
    def __init__(self, argv, env, cwd):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        # Through `env`, so that a missing program is an exit code, as on an engine.
        self._process = subprocess.Popen(
            ["env", *argv], env=env, cwd=cwd, start_new_session=True, bufsize=0, **pipes
        )
        self._output = queue.Queue()
        self._open = 2
        for stream, pipe in ((STDOUT, self._process.stdout), (STDERR, self._process.stderr)):
            threading.Thread(target=self._pump, args=(stream, pipe), daemon=True).start()

    def take_socket(self):
        return None

    def _pump(self, stream, pipe):
        with pipe:
            while data := pipe.read(65536):
                self._output.put((stream, data))
        self._output.put(None)

    def read(self):
        while self._open > 0:
            if chunk := self._output.get():
                return chunk
            self._open -= 1
        return None

    def write(self, data):
        view = memoryview(data)
        try:
            while view:
                view = view[self._process.stdin.write(view) :]
        except (OSError, ValueError):
            raise EngineError("closed") from None

    def close_stdin(self):
        self._process.stdin.close()

    def exit_code(self):
        code = self._process.wait()
        return code if code >= 0 else 128 - code

    def close(self):
        self.close_stdin()
        self._open = 0
        self._output.put(None)

    def kill(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
