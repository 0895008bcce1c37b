"""What the set-up scripts ask of an engine, so that they need no `docker` command."""

import sys

import docker

PARENT = ("debian", "trixie-slim")
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def main(request: str) -> None:
    api = docker.from_env(timeout=10 if request == "ping" else 600).api
    if request == "ping":
        api.ping()
    elif request == "pull-parent":
        if not api.images(":".join(PARENT)):
            api.pull(*PARENT)
            api.inspect_image(":".join(PARENT))
    elif request == "import-parent":
        trusted = [
            f"ENV {name}={CERTIFICATES}" for name in ("SSL_CERT_FILE", "PIP_CERT", "NODE_EXTRA_CA_CERTS")
        ]
        path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        api.import_image_from_file(sys.argv[2], *PARENT, changes=[path, *trusted, 'CMD ["bash"]'])
        api.inspect_image(":".join(PARENT))
    elif request == "remove-image":
        if api.images(sys.argv[2]):
            api.remove_image(sys.argv[2])
    else:
        sys.exit(f"unknown request: {request}")


if __name__ == "__main__":
    main(sys.argv[1])
