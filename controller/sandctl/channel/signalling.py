"""Sends a signal to a command's processes, and spares sandctl's own shells among them."""

from sandctl.channel.plain.processes import FUNCTIONS
from sandctl.channel.plain.scripts import unseen
from sandctl.channel.transport import Command, Transport

# The script finds every process before it signals any. It retries, since a command that has only just started may
# still have the name of sandctl's shell.
_SCRIPT = (
    FUNCTIONS
    + """
for try in 1 2 3 4 5 6 7 8 9 10; do
  found= begun=
  for entry in /proc/[0-9]*; do
    marked "$entry" "$1" && read -r name <"$entry/comm" || continue
    if [ "$name" = sandctl ]; then begun=1; else found="$found ${entry#/proc/}"; fi
  done
  [ -z "$found" ] || { kill "-$2" $found; exit 0; }
  [ "$begun" ] || exit 0
  sleep 0.05
done
"""
)


async def send_signal(transport: Transport, marker: str, number: int) -> None:
    """`number` is the signal's number on Linux."""
    argv, env = unseen(_SCRIPT, [marker, str(number)])
    running = await transport.run(Command(argv, "/", env, expendable=False))
    try:
        while await running.read():
            pass
    finally:
        await running.cancel(abandon=True)
