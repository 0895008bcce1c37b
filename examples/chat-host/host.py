"""A small agent host: each user's chat has its own sandbox, and the agent's tool calls run in it.

Run it with `python examples/chat-host/host.py`. A script stands in for the model.
"""

import asyncio
from pathlib import Path

from sandctl import AsyncSandboxManager, Caller, SandctlError

POLICY = Path(__file__).with_name("sandctl.yaml")


async def on_message(manager: AsyncSandboxManager, user: str, chat: str, text: str) -> str:
    """Where a real host would let its model choose the commands."""
    try:
        box = await manager.get_or_create(user, chat)
        await box.exec("cat >> notes.txt", stdin=f"{text}\n")
        result = await box.exec(["wc", "-l", "notes.txt"], timeout=30)
    except SandctlError as error:
        return f"the sandbox is not available: {error}"
    return result.stdout.strip()


async def converse(manager: AsyncSandboxManager, user: str, messages: list[str]) -> None:
    for text in messages:
        print(f"{user}: {await on_message(manager, user, 'general', text)}")
        # The container can go at any time: the next message brings it back, with its files.
        await manager.recreate(user)


async def main() -> None:
    async with AsyncSandboxManager(POLICY) as manager:

        @manager.tool
        async def send_message(text: str, caller: Caller) -> str:
            """Sends a message to the user. An agent in the sandbox finds this through /run/sandctl/mcp.json."""
            print(f"to {caller.user}: {text!r}")
            return "sent"

        await asyncio.gather(
            converse(manager, "ann", ["buy tea", "call the bank", "water the plants"]),
            converse(manager, "bo", ["$(rm -rf ~) is only text here"]),
        )
        for info in await manager.list():
            await (await manager.get(info.user, info.chat)).remove(purge=True)


if __name__ == "__main__":
    asyncio.run(main())
