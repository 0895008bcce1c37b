"""What to say about a key, or a shell's way of writing a value, that was copied from Compose or `docker run`."""

import re

_RENAMED = {
    "environment": "docker.env",
    "containerenv": "docker.env",
    "volumes": "docker.binds",
    "volume": "docker.binds",
    "mounts": "docker.binds",
    "memlimit": "docker.memory",
    "memswaplimit": "docker.memorySwap",
    "memoryswap": "docker.memorySwap",
    "cpucount": "docker.cpus",
    "pidslimit": "docker.pidsLimit",
    "workingdir": "docker.workdir",
    "readonly": "docker.readOnlyRoot",
    "networkmode": "docker.network",
    "capdrop": "docker.capDrop",
    "extrahosts": "docker.extraHosts",
    "addhost": "docker.extraHosts",
}
_COMMAND = "a sandbox runs the commands that it is sent; put what must run first in docker.setupCommand"
_PORTS = "a sandbox publishes no port; reach one with `sandctl forward`"
_OTHERWISE = {
    "build": "name the folder to build from in docker.build.context",
    "capadd": "list in docker.capDrop the capabilities to drop, instead of ALL",
    "command": _COMMAND,
    "entrypoint": _COMMAND,
    "containername": "sandctl names its containers; docker.containerPrefix sets how a name starts",
    "deploy": "write its limits as docker.memory, docker.cpus and docker.pidsLimit",
    "resources": "write its limits as docker.memory, docker.cpus and docker.pidsLimit",
    "envfile": "list each variable in docker.env as `NAME: ${NAME}`, which .env beside the policy can fill",
    "expose": _PORTS,
    "ports": _PORTS,
    "healthcheck": "write its test as sandbox.healthCheck.command",
    "networks": "name one network in docker.network, or allow hosts in egress.allow",
    "restart": "`sandctl watch` restarts a sandbox, and `alwaysOn: true` keeps it from stopping when idle",
    "securityopt": "no-new-privileges is set for you; for profiles, use docker.seccompProfile and docker.apparmorProfile",
    "shmsize": 'write docker.tmpfs: [/tmp, /var/tmp, /run, "/dev/shm:size=1g"], with your size',
    **dict.fromkeys(("privileged", "devices", "pid", "ipc"), "a sandbox never gets that; remove it"),
    **dict.fromkeys(("init", "tty", "stdinopen"), "sandctl sees to that itself; remove it"),
    **dict.fromkeys(("dependson", "hostname", "labels", "logging"), "sandctl has no such setting; remove it"),
}


def compose_key(name: str) -> str | None:
    plain = name.lower().replace("_", "").replace("-", "")
    if own := _RENAMED.get(plain):
        return f"did you mean {own.removeprefix('docker.')}? Here it is sandbox.{own}"
    return _OTHERWISE.get(plain)


def shell_syntax(text: str) -> str | None:
    """What to write instead, where `text` leans on a shell. Not for a secret, since it quotes a part."""
    if re.search(r"(\$\(|`)id -[ug]|\$\{?[UG]ID\b", text):
        return "a sandbox runs as you by default, so leave docker.user out, or write the numbers that `id` prints"
    if found := re.search(r"\$\(pwd\)|`pwd`|\$PWD\b", text):
        return f"no shell reads this, so in place of {found[0]} write . for the policy's folder"
    if re.search(r"\$HOME\b", text):
        return "no shell reads this, so in place of $HOME write ~"
    if found := re.search(r"\$\{([A-Z_][A-Z0-9_]*):?([-?])([^}]*)\}", text):
        default = f", and put `{found[1]}: {found[3]}` under a top-level `env:`" if found[2] == "-" else ""
        return f"in place of {found[0]} write ${{{found[1]}}}{default}"
    if found := re.search(r"\$([A-Z_][A-Z0-9_]*)", text):
        return f"in place of {found[0]} write ${{{found[1]}}}"
    return None
