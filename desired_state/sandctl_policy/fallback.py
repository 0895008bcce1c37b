"""What a sandbox gets while a change is held back: the last good settings, without any access that was since taken
away.
"""

from dataclasses import replace

from sandctl_policy.changes import compare
from sandctl_policy.environment import granting_variables
from sandctl_policy.spec import ContainerSpec, Mount
from sandctl_policy.targets import Target

# The settings in each group fall back together. The workspace and the workdir never do, since every call relies on
# them.
_FALLS_BACK = (
    (
        "image",
        "recipe",
        "platform",
        "setup",
        "init",
        "check",
        "limits",
        "tmpfs",
        "ulimits",
        "dns",
        "extra_hosts",
    ),
    ("seccomp", "seccomp_content"),
    *(
        (name,)
        for name in (
            "user",
            "read_only_root",
            "network",
            "cap_drop",
            "apparmor",
            "runtime",
            "gpus",
            "placement",
        )
    ),
)


def narrowed(good: Target, wanted: Target) -> Target:
    """Each setting is `good`'s, unless going from that to `wanted`'s would be a revocation."""
    old, new = good.spec, wanted.spec
    fields, spec = new.fields(""), new

    def adopt(trial: ContainerSpec) -> ContainerSpec:
        return (
            spec if any(change.access == "revokes" for change in compare(trial.fields(""), fields)) else trial
        )

    for names in _FALLS_BACK:
        spec = adopt(replace(spec, **{name: getattr(old, name) for name in names}))
    # Secrets keep their new values, since a secret may have been changed in order to revoke the old one.
    secrets = granting_variables(good.settings).keys() | granting_variables(wanted.settings).keys()
    env = {
        name: new.env[name] if name in secrets else value
        for name, value in old.env.items()
        if name in new.env
    }
    spec = adopt(replace(spec, env=env))
    had = {Mount.parse(bind).target for bind in old.binds}
    for added in (bind for bind in new.binds if Mount.parse(bind).target not in had):
        spec = adopt(replace(spec, binds=tuple(bind for bind in spec.binds if bind != added)))
    return replace(wanted, spec=replace(spec, browser=old.browser))
