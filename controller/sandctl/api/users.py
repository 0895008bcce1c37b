"""Which users a call may run as."""

import re
from fnmatch import fnmatchcase

from sandctl.errors import InvalidArgument, UserRefused
from sandctl_policy.spec import ROOT_USERS
from sandctl_policy.targets import Target


def must_switch(target: Target, own: str, user: str) -> bool:
    """Whether `user` differs from the sandbox's `own`. Raises UserRefused if the policy does not allow that user."""
    if not (isinstance(user, str) and re.fullmatch(r"\w[\w.$-]{0,63}", user, re.ASCII)):
        raise InvalidArgument('user is a name or an id as text, such as "root" or "1001"')
    names = ROOT_USERS if user in ROOT_USERS else (user,)
    if own.partition(":")[0] in names:
        return False
    # An engine reads 00 as a number, so a pattern for other ids must not let that through.
    is_plain = not user.isdigit() or user == str(int(user))
    if not (
        is_plain and any(fnmatchcase(name, listed) for name in names for listed in target.spec.allow_users)
    ):
        key = target.settings.source("allowUsers").key or "agents.defaults.sandbox.allowUsers"
        raise UserRefused(f"the policy lets no call run as {user}; add that user to {key}")
    return True
