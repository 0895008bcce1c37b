"""Every key of a policy, with its type, default and description."""

from sandctl_policy.schema.cluster_keys import KUBERNETES
from sandctl_policy.schema.credential_keys import CREDENTIALS
from sandctl_policy.schema.parts import (
    Schema,
    choice,
    count,
    flag,
    host_section,
    lenient,
    liftable,
    mapping,
    or_keyed,
    or_single,
    quantity,
    secret,
    section,
    text,
    texts,
    unused,
    value,
    variables,
    when_served,
)
from sandctl_policy.schema.tool_keys import HOST_TOOLS, MCP_SERVERS

BASE_IMAGE = "sandctl-base:latest"
BROWSER_IMAGE = "sandctl-browser:latest"


def _script(description: str) -> Schema:
    return value(["string", "array"], description, items={"type": "string"}, format="script")


def _period(description: str, default: int) -> Schema:
    return value("number", description, default, minimum=0, maximum=1_000_000)


_ULIMIT = value(
    ["string", "integer", "object"],
    'A number, "soft:hard", or {soft, hard}.',
    format="ulimit",
    properties={
        "soft": count("The soft limit.", least=-1, most=2**63 - 1),
        "hard": count("The hard limit.", least=-1, most=2**63 - 1),
    },
)

_BIND = value(
    ["string", "object"],
    "`source:target[:options]`, the text of Docker's `--mount`, or a mapping.",
    format="bind",
    properties={
        "type": text("Only `bind`.", form="word"),
        "source": text("The host's path."),
        "target": text("The path in the container."),
        "read_only": flag("Mount it read-only."),
        "readOnly": flag("Another spelling of read_only."),
        "consistency": unused("Docker Desktop's hint."),
        "bind": section(
            "Options.",
            selinux=text("`z` or `Z`."),
            propagation=choice("Mounts made later are never shared.", "rprivate"),
            create_host_path=unused("Whether Compose makes a missing source."),
        ),
    },
)


def _binds(description: str) -> Schema:
    return or_single(value("array", description, items=_BIND))


DOCKER = section(
    "The container. An agent's own values are ignored under scope `shared`.",
    image=text("The image. Sandboxes follow its id, so a rebuild replaces them.", BASE_IMAGE, "image"),
    platform=text("The image's platform, such as `linux/amd64`. Default: the engine's own.", form="platform"),
    build=section(
        "Build the image from a Dockerfile, in place of `image`.",
        context=text("The folder to build from. Its `.dockerignore` is followed.", form="path"),
        dockerfile=text("The Dockerfile, from that folder.", "Dockerfile"),
        args=variables("Values for its ARGs."),
    ),
    containerPrefix=text("The start of each container's name.", "sandctl-", "prefix"),
    workdir=text("Where the workspace is mounted, and where commands start.", "/workspace", "target"),
    readOnlyRoot=flag("Mount the image's own files read-only.", True),
    tmpfs=or_keyed(
        texts("In-memory folders, as `path` or `path:options`.", ["/tmp", "/var/tmp", "/run"], "tmpfs")
    ),
    network=text("`none`, `bridge`, or the name of a network.", "none", "network"),
    user=text("`uid:gid` or a name. Default: the caller, or a non-root stand-in for root.", form="user"),
    capDrop=or_single(texts("Linux capabilities to drop.", ["ALL"], "capability")),
    env=variables("Environment variables. An agent's merge over the defaults'.", default={"LANG": "C.UTF-8"}),
    setupCommand=_script("Run by `sh -c` in each new container before it serves. It must be repeatable."),
    initCommand=_script("Run by `sh -c` once for a sandbox's storage, before `setupCommand`."),
    pidsLimit=liftable(count("The most processes and threads.", 1024, most=4194304)),
    memory=liftable(quantity("The memory limit.", "memory", "2g")),
    memorySwap=quantity(
        "Memory plus swap; `unlimited` or -1 for no limit on swap. Default: no swap.", "swap"
    ),
    cpus=liftable(value("number", "How many cores' worth of time.", 1, minimum=0.01, maximum=4096)),
    ulimits=mapping("Process limits by name. An agent's merge over the defaults'.", _ULIMIT, format="ulimits")
    | {"x-pairs": True},
    seccompProfile=text("The path of a seccomp profile.", form="seccomp"),
    apparmorProfile=text("The name of an AppArmor profile.", form="profile"),
    runtime=text(
        "The OCI runtime, such as `runsc` for gVisor; on a cluster, the RuntimeClass. Default: the engine's.",
        form="profile",
    ),
    dns=or_single(texts("Addresses of DNS servers.", form="address")),
    extraHosts=or_keyed(texts("Entries for /etc/hosts, as `name:address`.", form="host")),
    binds=_binds(
        "Host paths to mount, as `source:target[:ro|rw][,z|Z]` or in Compose's long form. "
        "An agent's add to the defaults', and win on one target."
    ),
    dangerouslyAllowHostAccess=flag(
        "Permit host networking, unconfined profiles, and mounts of the engine's socket, "
        "system folders and credentials.",
        False,
    ),
    gpus=when_served(text("GPUs to pass in, as for Docker's `--gpus`: `all`, a number, or `device=0,1`.")),
    dangerouslyAllowReservedContainerTargets=when_served(
        flag("Permit binds at /workspace or /agent, or in them.")
    ),
    dangerouslyAllowExternalBindSources=when_served(flag("Permit binds from outside the agent's workspace.")),
    dangerouslyAllowContainerNamespaceJoin=when_served(flag("Permit a `container:` network.")),
)

BROWSER = section(
    "A companion container with Chromium. An agent's own values are ignored under scope `shared`.",
    enabled=flag("Give each sandbox one, where the `browser` tool is allowed.", False),
    image=text("Its image, which needs python3 and Chromium.", BROWSER_IMAGE, "image"),
    containerPrefix=text("The start of its name.", "sandctl-browser-", "prefix"),
    headless=flag("Run with no screen, and so no noVNC.", False),
    enableNoVnc=flag("Offer its screen as a web page.", True),
    noVncEnabled=flag("A newer spelling of enableNoVnc."),
    autoStart=flag("Run it whenever its sandbox runs. Otherwise it starts when the host asks for it.", True),
    autoStartTimeoutMs=count("How long Chromium may take to answer.", 30_000),
    cdpPort=count("The DevTools port, in the browser's container and in its sandbox.", 9222, 1024, 65535),
    vncPort=count("The VNC port, in its container.", 5900, 1024, 65535),
    noVncPort=count("The noVNC port, in its container.", 6080, 1024, 65535),
    network=text("Its network. Default: the sandbox's.", form="network"),
    binds=_binds("Host paths to mount in it. It gets none of `docker.binds`."),
    allowHostControl=unused("Whether OpenClaw's browser tool may drive the host's browser."),
    cdpSourceRange=unused("Who may reach the DevTools port; here only its sandbox and the host can."),
)

SANDBOX = section(
    "Whether and how an agent is sandboxed.",
    mode=choice("Which sessions are sandboxed.", "off", "non-main", "all", default="off"),
    scope=choice(
        "One sandbox for each session, each agent, or all.", "session", "agent", "shared", default="agent"
    ),
    perSession=flag("An older spelling of scope: true is `session`, false is `shared`."),
    workspaceAccess=choice(
        "The agent's workspace: not mounted, read-only at /agent, or writable at the workdir.",
        *("none", "ro", "rw"),
        default="none",
    ),
    workspaceRoot=text(
        "Where new private storage goes. Default: `sandboxes` in the state folder.", form="path"
    ),
    backend=text(
        "`sandctl` has OpenClaw run the agent through the plugin. Else docker or podman is managed.",
        "docker",
        "word",
    ),
    idleTimeout=quantity("Stop a sandbox that is idle this long; 0 never.", "duration", "30m"),
    alwaysOn=flag("Exempt from idle stop and idle pruning.", False),
    sessions=texts("Sessions that have a sandbox before first use, under scope `session`.", form="text"),
    pool=count(
        "Started spares to keep for new sessions and chats that have a private workspace.", 0, 0, 1000
    ),
    allowUsers=or_single(
        texts(
            "Other users that a call may run as, such as `root`: names, ids, or patterns with `*`.",
            form="login",
        )
    ),
    disk=liftable(quantity("The most that its private workspace and home may hold together.", "memory")),
    seed=text(
        "A folder to copy into each new private workspace. It is kept as the snapshot `seed`.", form="path"
    ),
    snapshots=section(
        "Copies of its workspace and home, to go back to.",
        every=quantity(
            "How often the watcher takes one, if files have changed; or `never`.", "patience", "never"
        ),
        keep=count("How many unnamed ones stay. Default: 20 with `every`, and otherwise all.", most=10_000),
        exclude=or_single(
            texts(
                "What no snapshot holds and no restore touches, as in a `.gitignore`. `~/` starts in the home.",
                form="ignore",
            )
        ),
        maxSize=quantity("The most that one sandbox's snapshots may take up together.", "memory", "20g"),
    ),
    docker=DOCKER,
    packages=section(
        "Installed on top of the image, in one that sandctl builds.",
        apt=or_single(texts("Debian packages, as `name` or `name=version`.", form="apt")),
        pip=or_single(texts("Python packages, as `name`, `name[extra]` or `name==version`.", form="pip")),
        npm=or_single(texts("Node packages, as `name` or `name@version`, installed globally.", form="npm")),
    ),
    healthCheck=section(
        "A new container serves only once this passes.",
        command=_script("Run by `sh -c`. It passes by exiting with 0."),
        timeout=quantity("How long it may run.", "interval", "10s"),
        interval=quantity("How often a running container is checked again; or `never`.", "patience", "never"),
        failures=count("Failures in a row after which a running container is replaced.", 3, most=1000),
    ),
    prune=section(
        "When containers and storage go. An agent's own values are ignored under scope `shared`.",
        idleHours=_period("Remove the container, not its files, after this many idle hours; 0 never.", 24),
        maxAgeDays=_period("Replace a container this many days old; 0 never.", 7),
        workspaceDays=_period("Delete private storage after this many idle days; 0 never.", 0),
    ),
    egress=section(
        "What a sandbox with no network may still reach, through sandctl's proxy.",
        allow=texts(
            "Hosts, as `name`, `*.name`, an address or a CIDR range, with an optional `:port`; else 80 and 443.",
            form="egress",
        ),
    ),
    credentials=or_single(
        texts("The names of the credentials that it may use. Each allows its hosts.", form="text")
    ),
    browser=BROWSER,
    ssh=unused("OpenClaw's SSH backend."),
    sessionToolsVisibility=unused("Which sessions OpenClaw's session tools see."),
)

TOOLS = host_section(
    "What a sandboxed agent may call.",
    deny=texts("Tools denied everywhere, sandboxes included."),
    allow=unused("OpenClaw's further filter on an agent's tools."),
    profile=unused("OpenClaw's named sets of tools."),
    sandbox=section(
        "Tool policy inside sandboxes.",
        tools=section(
            "Names, `group:` names and `*` patterns. Deny wins.",
            allow=texts("Only these tools; [] allows all. Default: Moltbot's list."),
            alsoAllow=texts("Added to the allow list, and lifted from the default deny list."),
            deny=texts("Never these tools. Default: Moltbot's list."),
        ),
    ),
    elevated=host_section(
        "OpenClaw's gates for running on the host. sandctl reports them, and never acts on them.",
        enabled=flag("Whether elevation is possible at all.", True),
        allowFrom=lenient(mapping("Senders that may elevate, by channel.", texts("Sender ids, or `*`."))),
    ),
)

_AGENT_KEYS = {
    "default": flag("Make this the agent that is meant when none is named. Default: the first."),
    "workspace": text(
        "The agent's own folder. Default: `workspace` or `workspace-<id>` beside the file.", form="path"
    ),
    "sandbox": SANDBOX,
    "tools": TOOLS,
}

CONTROLLER = section(
    "The controller itself.",
    name=text("Names this instance. Default: the file's stem and a digest of its path.", form="name"),
    stateDir=text(
        "Where its state lives. Default: `sandctl/<name>` in the user's state folder.", form="path"
    ),
    ipcDir=text("Where sandboxes' socket folders go. Default: `ipc` in the state folder.", form="path"),
    backend=choice(
        "The engine. Podman is reached through its Docker socket.", "docker", "kubernetes", default="docker"
    ),
    kubernetes=KUBERNETES,
    sockets=choice(
        "How sandboxes reach their sockets. `auto` tunnels where a mount can't work: Docker Desktop, gVisor, Kubernetes.",
        *("auto", "mount", "tunnel"),
        default="auto",
    ),
    storage=choice(
        "Where new private storage goes: a folder here, or the engine's volume. `auto` takes a volume where the "
        "engine does not share this machine's files.",
        *("auto", "bind", "volume"),
        default="auto",
    ),
    metrics=text(
        "Where the watcher serves /metrics and /healthz, such as 127.0.0.1:9464. Default: nowhere.",
        form="listen",
    ),
    api=section(
        "The HTTP API, which the watcher serves.",
        listen=text(
            "An address such as 127.0.0.1:8700, or a socket's path. Default: nowhere.", form="endpoint"
        ),
        tls=section(
            "Serves HTTPS.",
            cert=text("A PEM file with the certificate and its chain.", form="path"),
            key=text("A PEM file with its private key.", form="path"),
        ),
        behindProxy=flag(
            "Allows plain HTTP beyond loopback, since something in front of it ends TLS.", False
        ),
        keys=mapping(
            "Who may call it, by name.",
            section(
                "A key.",
                key=secret(
                    text("What its callers send: at least 16 letters, digits or signs.", form="apiKey")
                ),
                agents=or_single(texts("The agents whose sandboxes it reaches. Default: all.")),
                admin=flag("Also allows plans, reconciles and rollouts.", False),
            )
            | {"required": ["key"]},
        ),
    ),
    upstreamProxy=secret(
        text(
            "An HTTP proxy that allowed traffic goes through, but for the hosts in `NO_PROXY`.", form="proxy"
        )
    ),
    audit=section(
        "What is recorded as events, beside the loop's actions and the sockets' traffic.",
        commands=flag("Each command and file call.", False),
    ),
    maxContainers=count("The most sandboxes running at once.", 100),
    resync=quantity("How often the watcher looks at everything afresh.", "interval", "60s"),
    rollout=section(
        "How changes are carried out.",
        maxParallel=count("Sandboxes changed at once. A slow pull or setup gives up its place.", 4, most=256),
        canary=count("Sandboxes of the same settings that get a change before the rest.", 0, 0, 10_000),
        canaryTime=quantity("How long those must stay healthy.", "duration", "0s"),
        maxFailures=count("Sandboxes whose successors may fail before the rollout halts.", 3),
        historyLimit=count("Revisions to keep, with their images, for `rollout undo`.", 5, 2, 100),
        buildTimeout=quantity(
            "How long a build for `packages` or `docker.build` may take.", "interval", "30m"
        ),
        drainTimeout=quantity(
            "How long running work may keep a replaced container; or `never`.", "patience", "30m"
        ),
        revokeTimeout=quantity("The same, when the change takes access away.", "duration", "30s"),
        removalGrace=quantity(
            "How long the watcher keeps a sandbox that is no longer declared.", "duration", "30s"
        ),
        startTimeout=quantity(
            "How long a Pod may wait for a node, its volume and its image.", "interval", "5m"
        ),
        setupTimeout=quantity("How long `initCommand` and `setupCommand` may each run.", "interval", "10m"),
    ),
)

POLICY = host_section(
    "A sandctl policy. A Moltbot or OpenClaw config is one as it stands.",
    controller=CONTROLLER,
    agents=section(
        "The agents, and their sandboxes.",
        defaults=host_section(
            "What applies to every agent that does not say otherwise.",
            workspace=text("The default agent's folder.", form="path"),
            sandbox=SANDBOX,
        ),
        list=value(
            "array",
            "The agents. With none listed there is one, `main`.",
            items=host_section("An agent.", id=text("The agent's id."), **_AGENT_KEYS) | {"required": ["id"]},
        ),
        entries=mapping(
            "The agents by id, as newer OpenClaw lists them.", host_section("An agent.", **_AGENT_KEYS)
        ),
        ownership=unused("How OpenClaw routes to agents."),
    ),
    tools=TOOLS,
    credentials=CREDENTIALS,
    hostTools=HOST_TOOLS,
    mcpServers=MCP_SERVERS,
    session=host_section(
        "How conversations map to sessions.",
        scope=choice("Under `global`, the session `global` is the main one.", "per-sender", "global"),
        mainKey=unused("The main session is always `main`."),
    ),
    env=host_section("Values for `${VAR}`, used where neither the process nor `.env` has one.")
    | {"additionalProperties": {"additionalProperties": {}}},
    channels=lenient(
        mapping("OpenClaw's channels. Only their names are read, for `explain`.", host_section(""))
    ),
    plugins=lenient(
        host_section(
            "OpenClaw's plugins. `entries.sandctl.config` is a policy, which is merged over this file.",
            enabled=flag("Whether any plugin loads."),
            allow=texts("Only these plugins load."),
            deny=texts("These plugins never load."),
            entries=mapping("Plugins by id.", host_section("A plugin.", enabled=flag("Whether it loads."))),
        )
    ),
)
