"""Writes a first policy that fits the folder it is in, and says what that grants."""

import json
import os
import re
import secrets
from dataclasses import replace
from importlib.resources import files
from string import Template

import yaml

from sandctl.cli.console import say
from sandctl.cli.project import WORKDIR, Project, git_identity, survey, why_no_project
from sandctl.store.registry import Registry
from sandctl_policy.egress import Entry
from sandctl_policy.errors import Fault, PolicyError
from sandctl_policy.git_advice import as_written
from sandctl_policy.load import Loader
from sandctl_policy.paths import host_within, same_place
from sandctl_policy.reading.discovery import OWN_NAMES
from sandctl_policy.reading.files import Files, read_regular_file
from sandctl_policy.refusals import MountRules
from sandctl_policy.schema.publish import json_schema
from sandctl_policy.spec import Mount
from sandctl_policy.tree import Source, short_path

_SCHEMA_FILE = "sandctl.schema.json"
_NO_PROJECT = """\
      # workspace: ~/code/app
      # sandbox: {workspaceAccess: rw}"""


class _Starter(Template):
    delimiter = "%"


def write_starter(path: str, allow: list[str]) -> None:
    hosts = _hosts(allow)
    if os.path.lexists(path):
        raise _exists(path)
    os.makedirs(folder := os.path.dirname(path), exist_ok=True)
    # Two projects in folders of one name must not share an instance.
    stem = re.sub(r"[^a-z0-9]+", "-", os.path.basename(folder).lower())[:40].strip("-") or "sandboxes"
    name, identity, registry = f"{stem}-{secrets.token_hex(2)}", git_identity(folder), Registry()
    obstacle, project = _not_for_its_folder(path) or why_no_project(folder), None
    # As much as the rules on mounts allow: the project with all that git needs, or alone, or nothing.
    for beyond in () if obstacle else (True, False):
        wanted = survey(folder, beyond=beyond)
        if (refusal := _refusal(path, _text(path, name, identity, hosts, wanted), registry)) is None:
            project = wanted
            break
        obstacle = refusal
    content = _text(path, name, identity, hosts, project)
    try:
        with open(path, "xb") as file:
            file.write(content)
    except FileExistsError:
        raise _exists(path) from None
    if not os.path.lexists(schema_path := os.path.join(folder, _SCHEMA_FILE)):
        with open(schema_path, "x") as file:
            json.dump(json_schema(), file, indent=1)
    exposed = registry.read().approvals.exposure(path) is not None
    # A sandbox that has been here may have left git's pointers, or hooks' links, leading elsewhere.
    needs_review = exposed and project is not None and bool(project.binds)
    if exposed and not needs_review:
        registry.approve({path: content})
    say(f"Wrote {short_path(path)}, and {_SCHEMA_FILE} for your editor. The sandbox gets:")
    _describe_files(folder, project, obstacle)
    _describe_rest(identity, hosts, project)
    if needs_review:
        say(
            "A sandbox has had this folder before, so check those mounts, and approve them with `sandctl trust`."
        )
    say("Next: `sandctl exec -- ls`, or `sandctl shell`.")


def _exists(path: str) -> PolicyError:
    return PolicyError.at(Source(path), "already exists; edit it, or name another file with --config")


def _hosts(allow: list[str]) -> list[str]:
    hosts, faults = [], []
    for text in (host for given in allow for host in given.replace(",", " ").split() or [given]):
        try:
            hosts.append(str(Entry.parse(text)))
        except ValueError as error:
            faults.append(Fault(Source(key=f"--allow {text.rpartition('@')[2]}"), str(error)))
    if faults:
        raise PolicyError(faults)
    return list(dict.fromkeys(hosts))


def _not_for_its_folder(path: str) -> str | None:
    """Returns a reason if the file is not its folder's own policy, such as `policies/team.yaml` among others."""
    folder, name = os.path.split(path)
    if name in OWN_NAMES or same_place(os.path.realpath(folder), os.getcwd()):
        return None
    return "you ran `init` from another folder"


def _refusal(path: str, content: bytes, registry: Registry) -> str | None:
    reader = Files(lambda wanted: content if wanted == path else read_regular_file(wanted))
    try:
        rules = MountRules(Loader(path, os.environ, reader).policy(), None, registry.read().private)
        faults = [fault for found in rules.mounts if (fault := rules.fault(found))]
    except PolicyError as error:
        faults = [fault for fault in error.faults if fault.source.file == path]
    return faults[0].message.partition("; ")[0] if faults else None


def _quoted(value: object) -> str:
    """Quotes a value as JSON, which is YAML too. A `${NAME}` in it is escaped, so that it is not read as a variable."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(r"\$(?=\{[A-Z_][A-Z0-9_]*\})", "$$", text if text.isprintable() else json.dumps(value))


def _bind(mount: Mount, project: Project) -> str:
    """Relative where it can be, so that the project can move."""
    if host_within(mount.source, project.folder):
        mount = replace(mount, source=f"./{os.path.relpath(mount.source, project.folder)}")
    elif mount.target != mount.source:
        mount = replace(mount, source=os.path.relpath(mount.source, project.folder))
    return _quoted(as_written(mount))


def _is_roots(project: Project) -> bool:
    """Whether only root can write the project, so that the unprivileged user that root's sandboxes get could not."""
    found = os.stat(project.folder)
    return os.geteuid() == found.st_uid == 0 and not found.st_mode & 0o002


def _project_lines(project: Project) -> list[str]:
    docker = ['user: "0:0"  # root owns the project; it gets no capabilities'] if _is_roots(project) else []
    if project.workdir != WORKDIR:
        docker.append(f"workdir: {_quoted(project.workdir)}  # its place in its repository")
    docker += ["binds:"] if project.binds or project.guards else []
    for remark, mounts in (
        ("What git needs from outside the project.", project.binds),
        ("git on this machine runs what these hold, so the sandbox may only read them.", project.guards),
    ):
        docker += [f"  # {remark}", *(f"  - {_bind(mount, project)}" for mount in mounts)] if mounts else []
    sandbox = ["workspaceAccess: rw  # none, ro, rw", *(["docker:"] if docker else [])]
    sandbox += [f"  {line}" for line in docker]
    return ["workspace: .", "sandbox:", *(f"  {line}" for line in sandbox)]


def _text(path: str, name: str, identity: dict[str, str], hosts: list[str], project: Project | None) -> bytes:
    env = ["env:  # from your git config", "  LANG: C.UTF-8"] if identity else ["# env: {LOG: debug}"]
    env += [f"  {variable}: {_quoted(value)}" for variable, value in identity.items()]
    text = _Starter(files("sandctl.cli").joinpath("starter.yaml").read_text("utf-8")).substitute(
        name=name,
        identity="\n".join(f"        {line}" for line in env),
        allow=f"[{', '.join(map(_quoted, hosts))}]",
        project="\n".join(f"      {line}" for line in _project_lines(project)) if project else _NO_PROJECT,
    )
    if path.lower().endswith((".json", ".json5")):
        text = json.dumps({"$schema": f"./{_SCHEMA_FILE}", **yaml.safe_load(text)}, indent=2) + "\n"
    return text.encode()


def _row(label: str, text: str) -> None:
    say(f"  {label:<11}{text}")


def _describe_files(folder: str, project: Project | None, obstacle: str | None) -> None:
    if project is None:
        _row("files", f"an empty {WORKDIR} of its own. {folder} is not mounted: {obstacle}")
        _row("", "to work on a project, run `sandctl init` in its folder, or set the agent's workspace")
        return
    _row("read-write", f"{project.folder} at {project.workdir}")
    for mount in project.binds:
        _row("read-write" if mount.writable else "read-only", f"{mount.source} at {mount.target}, for git")
    if project.guards:
        guarded = ", ".join(short_path(mount.source) for mount in project.guards)
        _row("read-only", f"{guarded}, since git on this machine runs what they hold")
    for link in project.unguarded:
        _row("unguarded", f"{short_path(link)} is reached by a link, which the sandbox could point elsewhere")
    if obstacle:
        _row("no git", f"it needs files from outside the project, and sandctl {obstacle}")
    if _is_roots(project):
        _row("user", "root, with no capabilities, since root owns the project")


def _describe_rest(identity: dict[str, str], hosts: list[str], project: Project | None) -> None:
    if author := [identity[name] for name in ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL") if name in identity]:
        _row("git", f"commits as {', '.join(author)}")
    if hosts:
        _row("network", f"only {', '.join(hosts)}; add hosts to egress.allow")
    else:
        _row("network", "none; to allow hosts, such as your package index, list them in egress.allow")
        _row("", "(`sandctl init --allow HOST` writes them for you)")
    if project:
        say(
            "The sandbox can write this policy too, so once it has run, an edit counts only after `sandctl trust`."
        )
