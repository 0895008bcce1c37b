"""Inspect's calls, in terms of a sandbox's."""

import asyncio
import errno
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from sandctl.api.sandbox import AsyncSandbox
from sandctl.errors import (
    EngineError,
    FileTooLarge,
    InvalidArgument,
    SandboxFailed,
    TooManySandboxes,
    UserRefused,
)
from sandctl.integrations.inspect_ai.samples import Samples, clean_up

Config = SandboxEnvironmentConfigType | None
_CANNOT_RUN = 126


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except UserRefused as error:
        raise SandboxUserUnsupportedError(str(error)) from None
    except FileTooLarge:
        raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
    except (SandboxFailed, TooManySandboxes, EngineError) as error:
        raise SandboxUnavailableError(str(error)) from None


def _path_of(config: Config) -> str | None:
    if not isinstance(config, str | None):
        raise InvalidArgument(
            'the sandbox\'s config is a policy file, as in sandbox=("sandctl", "policy.yaml")'
        )
    return config and os.path.abspath(config)


@sandboxenv(name="sandctl")
class SandctlEnvironment(SandboxEnvironment):
    """`box` is the sample's sandbox, with all of sandctl's calls."""

    _open: ClassVar[dict[str | None, Samples]] = {}

    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self.box = box

    @classmethod
    def config_files(cls) -> list[str]:
        return ["sandctl.yaml", "sandctl.json"]

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        if (path := _path_of(config)) not in cls._open:
            cls._open[path] = Samples(path)
            await cls._open[path].open()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        await cls.task_init(task_name, config)
        return {"default": cls(await cls._open[_path_of(config)].take())}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        for environment in environments.values():
            await cls._open[_path_of(config)].give_back(environment.as_type(cls).box)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        if samples := cls._open.pop(_path_of(config), None):
            await samples.close(cleans=cleanup)
            if samples.unpurged:
                print(
                    f"{len(samples.unpurged)} sandbox(es) were kept; `inspect sandbox cleanup sandctl` purges them."
                )

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        found = await asyncio.to_thread(clean_up, id)
        for key, is_purged in found.items():
            print(
                f"{key}: {'purged' if is_purged else 'kept, since its eval still runs; name it to purge it'}"
            )
        if not found:
            print("No sandbox of an eval's was found.")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with _translated():
            ran = await self.box.exec(
                cmd,
                stdin=input,
                cwd=cwd or None,
                env=env,
                user=user,
                timeout=timeout or None,
                max_output=most,
            )
        if ran.timed_out:
            raise SandboxTimeoutError(
                f"it timed out after {timeout} s", ran.stdout + ran.stderr or None, reason="command"
            )
        if ran.truncated:
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, ran.stdout + ran.stderr
            )
        if ran.exit_code == _CANNOT_RUN and ran.stderr.endswith(f" {cmd[0]}: Permission denied\n"):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        hints = "".join(f"{hit}\n" for hit in ran.limits if ran.exit_code)
        return ExecResult(ran.exit_code == 0, ran.exit_code, ran.stdout, ran.stderr + hints)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _translated():
            await self.box.write_file(file, contents, user=user)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> Any:
        with _translated():
            content = await self.box.read_file(
                file, max_bytes=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE, user=user
            )
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        path = self.box._controller.source.path
        words = [
            "sandctl",
            "shell",
            *(("-c", path) if path else ()),
            "--session",
            self.box.key,
            *(("--as", user) if user else ()),
        ]
        return SandboxConnection(type="sandctl", command=shlex.join(words), container=self.box.name)
