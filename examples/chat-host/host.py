"""A small data-analysis chat. Each user's chat has a sandbox, in which a model's Python runs on what was uploaded.

Run it with `python examples/chat-host/host.py`. A script stands in for the users and the model.
"""

import asyncio
import base64
from pathlib import Path

from sandctl import AsyncSandboxManager

POLICY = Path(__file__).with_name("sandctl.yaml")
SALES = "month,sold\nJan,120\nFeb,135\nMar,180\n"


class Host:
    def __init__(self, manager: AsyncSandboxManager) -> None:
        self.manager = manager

    async def upload(self, user: str, chat: str, name: str, content: bytes) -> None:
        box = await self.manager.get_or_create(user, chat)
        await box.write_file(Path(name).name, content)

    async def run(self, user: str, chat: str, code: str) -> tuple[str, list[bytes]]:
        """Gives what the model is to be told, and any plots. The files are saved first, for `undo`."""
        box = await self.manager.get_or_create(user, chat)
        await box.snapshot()
        ran = await box.run_code(code, timeout=60)
        said = [
            "(Earlier variables are gone.)" * ran.restarted,
            ran.stdout.strip(),
            f"{ran.error.name}: {ran.error.value}" if ran.error else ran.text,
        ]
        plots = [base64.b64decode(result["image/png"]) for result in ran.results if "image/png" in result]
        return " ".join(filter(None, said)), plots

    async def undo(self, user: str, chat: str) -> list[str]:
        """Takes back what the last cell did to files, and names those."""
        box = await self.manager.get(user, chat)
        last = (await box.snapshots())[-1]
        replaced = await box.restore(last)
        return [change.path for change in await box.diff(last, replaced)]

    async def delete(self, user: str) -> None:
        await self.manager.remove(user, purge=True)


async def main() -> None:
    async with AsyncSandboxManager(POLICY) as manager:
        host = Host(manager)

        async def ask(user: str, code: str) -> list[bytes]:
            said, plots = await host.run(user, "general", code)
            print(f"{user}: {said}")
            return plots

        await host.upload("ann", "general", "sales.csv", SALES.encode())
        await ask("ann", "import pandas; sales = pandas.read_csv('sales.csv'); len(sales)")
        await asyncio.gather(ask("ann", "int(sales.sold.sum())"), ask("bo", "sales"))
        [plot] = await ask("ann", "sales.plot.bar(x='month'); 'plotted'")
        await asyncio.to_thread(Path("sales.png").write_bytes, plot)

        await ask("ann", "sales[:1].to_csv('sales.csv'); 'overwritten'")
        print("undone:", *await host.undo("ann", "general"))
        await ask("ann", "len(pandas.read_csv('sales.csv'))")
        await asyncio.gather(host.delete("ann"), host.delete("bo"))


if __name__ == "__main__":
    asyncio.run(main())
