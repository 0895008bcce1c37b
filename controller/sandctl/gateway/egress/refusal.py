"""Why the proxy would not, or could not, pass something on."""


class Refusal(Exception):
    """Its text goes to the sandbox, and `cause` only to the operator.

    `entry` is what to add to `egress.allow` to allow the request.
    """

    def __init__(
        self, status: int, text: str, *, credential: str = "", cause: str = "", entry: str | None = None
    ) -> None:
        super().__init__(text)
        self.status = status
        self.credential = credential
        self.cause = cause or text
        self.entry = entry
