"""How sandctl's Python gets into a sandbox: a few lines load the rest, which is never installed there."""

import marshal
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from sandctl.channel.resident import wire

_RESIDENT = "sandctl.channel.resident"
_LOAD = """
import marshal, os, sys
sys.version_info >= (3, 8) or sys.exit(127)
def load(sources):
    for name, source in sources:
        parent, _, own = name.rpartition('.')
        module = sys.modules[name] = type(sys)(own)
        setattr(sys.modules.setdefault(parent, type(sys)(parent)), own, module)
        exec(compile(source, own, 'exec'), vars(module))
    return module
"""
_FROM_STREAM = """
def read(size):
    data = b''
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit()
    return data
load(marshal.loads(read(int(read(8))))).main()
"""
_FROM_ARGUMENTS = """
start = 2 + int(sys.argv[1])
load(zip(sys.argv[start::2], sys.argv[start + 1::2])).main(*sys.argv[2:start])
"""
# Python runs isolated and without `site`, so that no file or variable in the sandbox can replace a module.
_PYTHON = ("python3", "-I", "-S", "-X", "utf8", "-c")
ARGV = (*_PYTHON, _LOAD + _FROM_STREAM)


@cache
def _sources(*modules: str, package: str = _RESIDENT) -> list[tuple[str, str]]:
    """The modules' names and source. List each module after those that it imports."""
    places = [("sandctl", "process_name"), *((package, name) for name in modules)]
    return [(f"{home}.{name}", files(home).joinpath(f"{name}.py").read_text()) for home, name in places]


@cache
def program() -> bytes:
    modules = ("wire", "call", "sweep", "sockets", "counters", "commands", "replacement", "files", "loop")
    packed = marshal.dumps(_sources(*modules), wire.MARSHAL)
    return b"%8d" % len(packed) + packed


def command(package: str, modules: Sequence[str], *arguments: str) -> list[str]:
    """A command line that calls the last module's `main`. The source goes as arguments, so stdin stays free."""
    sources = (part for source in _sources(*modules, package=package) for part in source)
    return [*_PYTHON, _LOAD + _FROM_ARGUMENTS, str(len(arguments)), *arguments, *sources]


def resident(module: str, *arguments: str) -> list[str]:
    return command(_RESIDENT, (module,), *arguments)


def kernel_keeper(*arguments: str) -> list[str]:
    """The command line of a kernel's keeper. It is not isolated, since it imports the sandbox's own packages."""
    argv = command(_RESIDENT, ("wire", "counters", "kernels"), *arguments)
    return [word for word in argv[: len(_PYTHON)] if word not in ("-I", "-S")] + argv[len(_PYTHON) :]


def archiver(verb: str, folder: str) -> list[str]:
    return command(_RESIDENT, ("replacement", "tars", "archives"), verb, folder)
