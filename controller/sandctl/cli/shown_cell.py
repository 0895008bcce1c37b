"""Prints a cell's output while the cell runs, for `sandctl run-code`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from sandctl.api.cells import Cell
from sandctl.api.code_results import Happening, Printed, Shown
from sandctl.cli.console import tell
from sandctl.cli.invoker import invoker
from sandctl.engine.protocol import STDERR, STDOUT
from sandctl.text import printable


class ShownCell(Cell):
    async def run(self) -> AsyncGenerator[Happening, None]:
        is_first = True
        async with aclosing(super().run()) as happenings:
            async for one in happenings:
                if is_first and self.restarted:
                    tell("note", "cyan", "the kernel had restarted, so earlier variables are gone")
                is_first = False
                if isinstance(one, Printed):
                    await self._print(STDOUT if one.stream == "stdout" else STDERR, one.text)
                elif isinstance(one, Shown):
                    text = str(one.data.get("text/plain") or ", ".join(one.data))
                    await self._print(STDOUT, printable(text).rstrip() + "\n")
                yield one

    async def _print(self, descriptor: int, text: str) -> None:
        asker = invoker.get()
        shown = printable(text) if asker.stream(descriptor).isatty() else text
        await asker.write(self.router.core, descriptor, shown.encode(errors="replace"))
