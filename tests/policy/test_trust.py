import os

import pytest

from policy.writing import docker, load, write
from sandctl_policy.trust import Approvals, UntrustedPolicy, content_digest


@pytest.fixture
def app(project):
    (project / "app").mkdir()
    return f"{project}/app"


def approving(writable, files):
    bare = Approvals(frozenset([writable]))
    places = {
        bare.exposure(path).place: content_digest(data) for path, data in files.items() if data is not None
    }
    return Approvals(bare.writable, places)


def unapproved(approvals, files):
    return [exposure.path for exposure in approvals.unapproved(files)]


def test_a_file_that_no_sandbox_could_write_needs_no_approval(app):
    assert unapproved(approving(app, {}), {f"{app}-two/p.yaml": b"x", f"{app}.yaml": b"x"}) == []


def test_a_planted_file_is_refused_with_the_command_to_run(app):
    with pytest.raises(
        UntrustedPolicy, match=f"app/deep/p.yaml: not yet approved.*{app}; run `sandctl trust`"
    ):
        approving(app, {}).require({f"{app}/deep/p.yaml": b"x"})


@pytest.mark.parametrize("now", [b"edited", b"", None])
def test_only_the_approved_content_counts(app, now):
    path = f"{app}/.env"
    approvals = approving(app, {path: b"approved"})
    approvals.require({path: b"approved"})
    with pytest.raises(UntrustedPolicy, match="changed since it was approved"):
        approvals.require({path: now})


def test_a_file_that_was_never_there_needs_no_approval(app):
    assert unapproved(approving(app, {}), {f"{app}/.env": None}) == []


def test_approval_does_not_travel_with_a_copy(app):
    assert unapproved(approving(app, {f"{app}/a.yaml": b"x"}), {f"{app}/b.yaml": b"x"}) == [f"{app}/b.yaml"]


def test_a_file_mounted_writable_on_its_own_is_exposed(app):
    assert unapproved(approving(f"{app}/p.yaml", {}), {f"{app}/p.yaml": b"x"}) == [f"{app}/p.yaml"]


def test_a_link_into_out_of_or_through_a_writable_folder_is_exposed(app, project):
    os.symlink("app/p.yaml", "into")
    os.symlink("../safe.yaml", "app/out")
    os.symlink("app/out", "through")
    paths = [f"{project}/{name}" for name in ("into", "app/out", "through")]
    assert unapproved(approving(app, {}), dict.fromkeys([*paths, f"{project}/safe.yaml"], b"x")) == paths


def test_approval_holds_whichever_path_leads_to_the_file(app, project):
    os.symlink(app, "alias")
    assert unapproved(approving(app, {f"{app}/p.yaml": b"x"}), {f"{project}/alias/p.yaml": b"x"}) == []


def test_includes_dotenv_and_profiles_need_approval_like_the_policy(app):
    paths = [
        write("CPUS=2", "app/.env"),
        write({}, "app/profile.json"),
        write(docker(cpus="${CPUS}", seccompProfile="profile.json"), "app/part.yaml"),
    ]
    policy = load({"$include": "part.yaml"}, "app/p.yaml")
    assert sorted(unapproved(approving(app, {}), policy.files)) == sorted([policy.path, *paths])
