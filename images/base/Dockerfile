FROM debian:trixie-slim

RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates curl git procps python3 \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1000 --create-home --shell /bin/bash sandbox \
 && install -d -o sandbox -g sandbox /workspace \
 && printf '#!/bin/sh\nexec /run/sandctl/bridge\n' >/usr/local/bin/sandctl-bridge \
 && chmod 755 /usr/local/bin/sandctl-bridge

ENV LANG=C.UTF-8
USER sandbox
WORKDIR /workspace
CMD ["sleep", "infinity"]
