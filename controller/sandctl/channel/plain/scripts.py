"""Runs sandctl's own shell scripts so that an agent's `pkill` or `killall` passes them by.

Such a shell has another name, outlives every signal but SIGKILL, and shows neither its script nor
its arguments in its command line.
"""

import re
from collections.abc import Sequence
from secrets import token_hex

from sandctl.channel.resident.wire import COUNTERS
from sandctl.channel.transport import Counters, Program, counters_of

_MOST_HIDDEN, _LONGEST_HIDDEN = 256, 30_000
_RENAME = "{ printf sandctl >/proc/self/comm; } 2>/dev/null || :"
SHIELD = "trap '' HUP INT QUIT TERM\n"
"""Ignores these signals. Whatever the script starts ignores them too."""
SHIELD_SELF = "trap : HUP INT QUIT TERM\n"
"""A caught signal, unlike an ignored one, is not passed on. So a command still gets its signals."""
EXPENDABLE = "{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null"
# Its variables have long names, since one that the caller exports would reach the command changed.
COUNT = """
_sandctl_count() {
  _sandctl_value=-
  for _sandctl_file in "$2" "$3"; do
    [ ! -r "$_sandctl_file" ] || while read -r _sandctl_word _sandctl_number; do
      [ "$_sandctl_word" != "$1" ] || _sandctl_value=$_sandctl_number
    done <"$_sandctl_file"
  done
  _sandctl_counts="$_sandctl_counts $_sandctl_value"
}
count() { %s; }
""" % "; ".join(f"_sandctl_count {' '.join(where)}" for where in COUNTERS.values())  # noqa: UP031
"""Call `count` before a command and after it. `$_sandctl_counts` is then text for `parse_counts`."""
COUNTS = rb"(?: (?:-|\d{1,20})){%d}" % (2 * len(COUNTERS))


def unseen(script: str, arguments: Sequence[str] = ()) -> Program:
    name = f"_{token_hex(3)}"
    fits = len(arguments) <= _MOST_HIDDEN and all(len(word) <= _LONGEST_HIDDEN for word in arguments)
    env = {f"{name}_{number}": word for number, word in enumerate(arguments)} if fits else {}
    restore = "set -- " + " ".join(f'"${each}"' for each in env) if fits else ":"
    env[name] = f"{_RENAME}; {restore}; unset {name} {' '.join(env)}\n{script}"
    return ["/bin/sh", "-c", f'eval "${name}"', "sandctl", *(() if fits else arguments)], env


def parse_counts(text: bytes) -> Counters:
    if not re.fullmatch(COUNTS, text):
        return {}
    numbers = [int(word) if word.isdigit() else None for word in text.split()]
    before, after = numbers[: len(COUNTERS)], numbers[len(COUNTERS) :]
    return counters_of(dict(zip(COUNTERS, before, strict=True)), dict(zip(COUNTERS, after, strict=True)))
