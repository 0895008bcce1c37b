"""What a sandbox holds in the place of a credential's value."""

import hmac

from sandctl.ids import StorageId
from sandctl_policy.credentials import Credential


def stand_in(credential: Credential, salt: str, storage: StorageId) -> str:
    """The placeholder for a credential.

    It is derived from the storage's id, so it stays valid when the container is replaced or a spare is claimed.
    """
    return (
        "sandctl_"
        + hmac.new(salt.encode(), f"{storage} {credential.key}".encode(), "sha256").hexdigest()[:32]
    )
