FROM debian:trixie-slim

# git, ssh and Node ask for the user's name. For a uid that the image lacks, sandctl supplies one.
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates curl git libnss-extrausers procps python3 \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1000 --create-home --shell /bin/bash sandbox \
 && sed -i -E 's/^(passwd|group):.*/& extrausers/' /etc/nsswitch.conf \
 && ln -s /run/sandctl/passwd /run/sandctl/group /var/lib/extrausers/ \
 && install -d -o sandbox -g sandbox /workspace \
 && git config --system safe.directory '*' \
 && printf '#!/bin/sh\nexec /run/sandctl/bridge\n' >/usr/local/bin/sandctl-bridge \
 && chmod 755 /usr/local/bin/sandctl-bridge

# What a sandbox installs for itself comes last, so that it can't stand in for python3.
ENV LANG=C.UTF-8 \
    PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/home/sandbox/.local/bin
USER sandbox
WORKDIR /workspace
CMD ["sleep", "infinity"]
