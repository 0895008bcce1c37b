"""`sandctl openclaw`: makes sandctl OpenClaw's sandbox backend, and undoes that."""

import os

from sandctl.cli import options
from sandctl.cli.console import confirm, say
from sandctl.cli.opening import open_for
from sandctl.service.policy_source import PolicySource
from sandctl.store.instance import Instance
from sandctl_policy.reading.discovery import openclaws_file


def install(force: options.Force = False) -> None:
    """Install sandctl's plugin in OpenClaw, or refresh it. No agent uses it until you set its backend.

    Example: sandctl openclaw install --force
    """
    from sandctl.integrations.openclaw import installing
    from sandctl.integrations.openclaw.checks import TURN_ON

    path = openclaws_file(os.environ)
    confirm(
        f"Have OpenClaw install the plugin, which runs inside it and starts sandctl, and note that in {path}?",
        force,
    )
    installing.install()
    say(f"The plugin is installed. To use it, run this, and restart the gateway if one runs:\n\n  {TURN_ON}")


def uninstall(force: options.Force = False) -> None:
    """Put OpenClaw back on its Docker backend, and remove the plugin and sandctl's containers. Files stay.

    Example: sandctl openclaw uninstall --force
    """
    from sandctl.integrations.openclaw import installing

    source = PolicySource(openclaws_file(os.environ))
    policy, location = source.load_controller(), source.locate()
    keys = "".join(f", set {key} to docker" for key in installing.backend_keys(policy))
    confirm(f"Remove the containers of {source.path}{keys}, and remove the plugin with its settings?", force)
    installing.switch_back(policy)
    if policy.served and Instance.read(location.folder):
        with open_for(source, location, writable=True) as controller:
            controller.core.run(controller.refresh())
            controller.core.run(controller.down())
    installing.uninstall()
    say("The plugin is removed, and every workspace is as it was. Restart the gateway if one runs.")


def bridge() -> None:
    """Serve the plugin on stdin and stdout."""
    from sandctl.integrations.openclaw.bridge import serve
    from sandctl.memory import prepare_for_long_run

    prepare_for_long_run()
    serve()
