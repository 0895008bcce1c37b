"""How the resident program gets into a sandbox: a few lines read the rest from the stream."""

import marshal
from functools import cache
from importlib.resources import files

_PACKAGE = "sandctl.channel.resident"
_MODULES = ("wire", "call", "sweep", "sockets", "commands", "files", "loop")
_LOADER = f"""
import marshal, os, sys
assert sys.version_info >= (3, 8)
def read(size):
    data = b''
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit()
    return data
package = sys.modules['{_PACKAGE}'] = type(sys)('resident')
for name, source in marshal.loads(read(int(read(8)))):
    module = sys.modules['{_PACKAGE}.' + name] = type(sys)(name)
    setattr(package, name, module)
    exec(compile(source, name, 'exec'), vars(module))
module.main()
"""
# Isolated and with no site, so that no file or variable of the sandbox's can stand in for a module.
PYTHON = ("python3", "-I", "-S", "-X", "utf8", "-c")
ARGV = (*PYTHON, _LOADER)


@cache
def program() -> bytes:
    sources = [(name, files(_PACKAGE).joinpath(f"{name}.py").read_text()) for name in _MODULES]
    # Version 2 of the format is read by every Python 3.
    packed = marshal.dumps(sources, 2)
    return b"%8d" % len(packed) + packed
