FROM debian:trixie-slim

# git, ssh and Node ask for the user's name. For a uid that the image lacks, sandctl supplies one.
# With no network Docker leaves the host's own name out of /etc/hosts, and Java and many a test server look it up.
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      bzip2 ca-certificates curl file git iproute2 jq less libnss-extrausers libnss-myhostname lsof make nano \
      netcat-openbsd openssh-client patch procps psmisc python-is-python3 python3 python3-pip python3-venv \
      ripgrep tree unzip wget xz-utils zip \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1000 --create-home --shell /bin/bash sandbox \
 && sed -i -E 's/^(passwd|group):.*/& extrausers/' /etc/nsswitch.conf \
 && ln -s /run/sandctl/passwd /run/sandctl/group /var/lib/extrausers/ \
 && install -d -o sandbox -g sandbox /workspace \
 && printf '#!/bin/sh\nexec /run/sandctl/bridge\n' >/usr/local/bin/sandctl-bridge \
 && chmod 755 /usr/local/bin/sandctl-bridge

# Without Debian's marker, pip installs into the home. A diversion keeps it away when Python is upgraded.
# A login shell sets PATH afresh, and would lose what pip installs.
# git ranks a configured address above a user's EMAIL, so the fallback is in EMAIL, and then the mail name.
RUN dpkg-divert --local --rename /usr/lib/python3*/EXTERNALLY-MANAGED \
 && echo 'PATH="$PATH:/home/sandbox/.local/bin"' >/etc/profile.d/sandctl.sh \
 && git config --system safe.directory '*' \
 && git config --system user.name Sandbox \
 && echo sandctl.invalid >/etc/mailname

# Programs that were written for E2B expect their files there.
RUN ln -s /workspace /home/user

# What a sandbox installs for itself comes last, so that it can't stand in for python3.
ENV EMAIL=sandbox@sandctl.invalid \
    LANG=C.UTF-8 \
    PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/home/sandbox/.local/bin \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_ROOT_USER_ACTION=ignore
USER sandbox
WORKDIR /workspace
CMD ["sleep", "infinity"]
