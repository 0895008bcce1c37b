"""Finding and ending processes by their marker, in `sh` alone. It forks nothing, so it works at the pid limit."""

from collections.abc import Sequence
from contextlib import suppress

from sandctl.channel.plain.scripts import SHIELD, unseen
from sandctl.channel.resident.wire import MARKER
from sandctl.channel.transport import Program
from sandctl.engine.capture import capture
from sandctl.engine.protocol import Engine
from sandctl.errors import ContainerGone, EngineError
from sandctl.ids import ContainerId

PATIENCE = 15.0

# It keeps its stderr open, since containerd ends an exec's input along with either output.
# The rule for a tree, and the stopping before killing, are those of `resident.sweep`.
FUNCTIONS = f"""{SHIELD}
any=
marked() {{
  while IFS= read -r line || [ -n "$line" ]; do
    case $line in *{MARKER}="$2"$any*) return 0;; esac
  done <"$1/environ"
  return 1
}}
sweep() {{
  mark=$1 found=" " grown=1
  while [ "$grown" ]; do
    grown=
    for entry in /proc/[0-9]*; do
      pid=${{entry#/proc/}}
      case $found in *" $pid "*) continue;; esac
      read -r line <"$entry/stat" || continue
      set -- ${{line##*) }}
      case $found in *" $2 "* | *" $4 "*) ;; *) marked "$entry" "$mark" || continue;; esac
      kill -STOP "$pid"
      found="$found$pid " grown=1
    done
  done
  finish
}}
finish() {{ kill -KILL $found; }}
exec 3>&2 2>/dev/null
"""
_FIND = (
    FUNCTIONS
    + 'for each; do for entry in /proc/[0-9]*; do marked "$entry" "$each" && echo "$each" && break; done; done; exit 0'
)
# sandctl's own shells are spared, so that each can tell how its command ended. `any` stands for a marker's
# first digit, since this script's own text is among its variables.
_END_WRITERS = f"""{FUNCTIONS}
finish() {{
  for pid in $found; do read -r name <"/proc/$pid/comm"; [ "$name" = sandctl ] || kill -KILL "$pid"; done
  kill -CONT $found
}}
pick() {{
  most=$1
  for entry in /proc/[0-9]*; do
    pid=${{entry#/proc/}} written=0
    while read -r name count; do [ "$name" != write_bytes: ] || written=$count; done <"$entry/io"
    eval "added=\\$((written - \\${{had_$pid:-0}})) had_$pid=\\$written"
    [ "$added" -gt "$most" ] && marked "$entry" "" || continue
    rest=${{line#*{MARKER}=}}
    chosen=${{rest%"${{rest#????????????????}}"}} most=$added
  done
}}
chosen= any=[0-9a-f]
[ "$1" ] || {{ pick 1048576; sleep 0.03; pick 65536; }}
[ -z "$chosen" ] || any=
sweep "$chosen"
"""


def writers_ender(*, everything: bool) -> Program:
    """A command that ends the tree that writes fastest, or else has written most. If none stands out, it ends all."""
    return unseen(_END_WRITERS, ["all" * everything])


def finder(markers: Sequence[str]) -> Program:
    """A command that prints the markers that some process still carries."""
    return unseen(_FIND, markers)


def surviving(
    engine: Engine, container_id: ContainerId, markers: Sequence[str], user: str | None = None
) -> set[str]:
    """The markers that some process still carries. If that can't be found out, it returns all of them."""
    with suppress(EngineError):
        argv, env = finder(markers)
        found = capture(engine, container_id, argv, PATIENCE, env=env, cwd="/", user=user)
        if found.exit_code == 0:
            return set(markers) & set(found.output.split())
    try:
        return set() if engine.inspect(container_id).status == "stopped" else set(markers)
    except ContainerGone:
        return set()
    except EngineError:
        return set(markers)
