"""The same turns give the same results on OpenClaw's Docker backend and on sandctl's."""

import base64
import re
import shutil

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]
PATCH = "*** Begin Patch\n*** Add File: sub/patched.txt\n+patched\n*** End Patch"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
CALLS = [
    'exec 2>&1; id -u; pwd; echo "$HOME $PATH $SHARED $OWN"; cat /tmp/set-up; cat; cat /data/bound; ls -A . /agent',
    "ls /tmp/used; touch /tmp/used",
    ["exec", {"command": "pwd; echo $GIVEN; exit 3", "env": {"GIVEN": "it's $given"}}],
    ["write", {"path": "sub/a.txt", "content": "one\nzwölf\n"}],
    ["edit", {"path": "sub/a.txt", "edits": [{"oldText": "one", "newText": "two"}]}],
    ["apply_patch", {"input": PATCH}],
    ["read", {"path": "sub/a.txt"}],
    ["read", {"path": "missing"}],
    ["read", {"path": "/agent/owners.txt"}],
    ["read", {"path": "/etc/passwd"}],
    "cd sub && ln -s a.txt link && ln -s . here && ln -s /etc out",
    ["read", {"path": "sub/here/link"}],
    ["read", {"path": "sub/out/passwd"}],
    ["write", {"path": "sub/here/new/b.txt", "content": "through a link"}],
    ["write", {"path": "sub/a.txt/b.txt", "content": "under a file"}],
    ["ls", {"path": "sub"}],
    ["write", {"path": "skills/notes/SKILL.md", "content": "changed"}],
    ["exec", {"command": "cat a.txt patched.txt", "workdir": "sub"}],
    "exec 2>&1; cat skills/notes/SKILL.md; "
    "for p in . skills .openclaw/sandbox-skills/skills /agent /data /etc; do touch $p/x; done",
    ["exec", {"command": "sleep 1; exit 4", "background": True}],
    ["process", {"action": "poll", "sessionId": "$SESSION", "timeout": 20_000}],
]


def plain(text):
    """OpenClaw refuses a path outside the mounts on both, in words that only its own backend can choose."""
    text = re.sub(
        r"(Sandbox path (is container-only|escapes)|Path escapes sandbox root).*", "outside the mounts", text
    )
    return re.sub(r"session [\w-]+, pid \d+", "session", text)


def on_both(claw, agents, play):
    """What `play` gives on each backend, from the same files."""
    entries = {
        name: {"workspace": str(claw.state / f"of-{name}"), "sandbox": sandbox}
        for name, sandbox in agents.items()
    }
    (claw.home / "data").mkdir()
    (claw.home / "data/bound").write_text("bound\n")
    docker = {"env": {"SHARED": "shared"}, "setupCommand": "echo $SHARED >/tmp/set-up"}
    claw.sandbox(
        docker=docker | {"binds": [f"{claw.home}/data:/data:ro"], "dangerouslyAllowExternalBindSources": True}
    )
    claw.edit(
        agents={"ownership": "explicit", "entries": entries} if len(entries) > 1 else {"entries": entries}
    )
    # Either would make the second round differ from the first, or start a turn of its own.
    claw.edit(agents={"defaults": {"skipBootstrap": True}}, tools={"exec": {"notifyOnExit": False}})
    played = []
    for prepare in (lambda: None, claw.install):
        for name in agents:
            (skill := claw.state / f"of-{name}/skills/notes").mkdir(parents=True, exist_ok=True)
            (skill / "SKILL.md").write_text("---\nname: notes\ndescription: Notes.\n---\n")
            (claw.state / f"of-{name}/owners.txt").write_text("the owner's")
        prepare()
        claw.start_gateway()
        played.append(play(f"r{len(played)}"))
        claw.stop_gateway()
        folders = ("sandboxes", "sandboxes/*", "of-*")
        for made in [
            path
            for folder in folders
            for name in ("sub", "x")
            for path in claw.state.glob(f"{folder}/{name}")
        ]:
            shutil.rmtree(made) if made.is_dir() else made.unlink()
    assert claw.containers("sandctl.instance")
    return played


def two_sessions(claw, agent, run):
    first = claw.results(*CALLS, session=f"agent:{agent}:{run}a")
    return list(map(plain, first + claw.results(*CALLS[:2], session=f"agent:{agent}:{run}b")))


def test_agent_and_session_scopes_under_each_access(claw):
    agents = {
        f"{scope}-{access}": {
            "scope": scope,
            "workspaceAccess": access,
            "docker": {"env": {"OWN": scope + access}},
        }
        for scope in ("agent", "session")
        for access in ("none", "ro", "rw")
    }
    theirs, ours = on_both(claw, agents, lambda run: {name: two_sessions(claw, name, run) for name in agents})
    assert ours == theirs
    assert ("two\nzwölf\npatched" in ours["agent-none"], "shared sessionrw" in ours["session-rw"][0]) == (
        True,
        True,
    )


@pytest.mark.parametrize("access", ["none", "ro", "rw"])
def test_the_shared_scope(claw, access):
    agents = {"main": {"scope": "shared", "workspaceAccess": access}}
    # OpenClaw gives every shared container one name, and these cases run side by side.
    claw.sandbox(docker={"containerPrefix": f"openclaw-{access}-"})
    theirs, ours = on_both(claw, agents, lambda run: two_sessions(claw, "main", run))
    assert ours == theirs
    assert ours[-1] == "/tmp/used"


def test_non_main_inbound_media_and_the_browser(claw):
    agents = {"main": {"mode": "non-main"}, "surfer": {"browser": {"enabled": True}, "scope": "session"}}
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
    claw.edit(tools={"sandbox": {"tools": {"alsoAllow": ["browser"]}}})

    def play(run):
        where = "test -e /tmp/set-up && echo sandbox || echo host"
        results = [claw.results(where, session=f"agent:main:{name}")[0] for name in ("main", run)]
        for workspace in claw.state.glob("sandboxes/*"):  # where OpenClaw puts what a channel receives
            (workspace / "media/inbound").mkdir(parents=True, exist_ok=True)
            (workspace / "media/inbound/a.png").write_bytes(base64.b64decode(PIXEL))
        results += claw.results(
            "wc -c <media/inbound/a.png",
            session=f"agent:main:{run}",
            content=[{"type": "text", "text": "go"}, image],
        )
        return results, claw.turn("true", session=f"agent:surfer:{run}").said

    theirs, ours = on_both(claw, agents, play)
    print(theirs, ours)
    assert ours == theirs
    assert ours[0] == ["host", "sandbox", "70"]
