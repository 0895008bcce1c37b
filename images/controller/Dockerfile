FROM debian:trixie-slim

RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1000 --home-dir /state sandctl \
 && python3 -m venv /opt/sandctl

# `sandctl images build controller` supplies both, from the sandctl that is installed.
COPY requirements.txt /opt/sandctl/
RUN /opt/sandctl/bin/pip install --no-cache-dir --requirement /opt/sandctl/requirements.txt
COPY packages /opt/sandctl/packages
RUN echo /opt/sandctl/packages >"$(echo /opt/sandctl/lib/python3*/site-packages)/sandctl.pth" \
 && python3 -m compileall -q /opt/sandctl/packages \
 && printf '#!/bin/sh\nexec /opt/sandctl/bin/python -P -m sandctl "$@"\n' >/usr/local/bin/sandctl \
 && chmod 755 /usr/local/bin/sandctl

ENV LANG=C.UTF-8
USER 1000:1000
ENTRYPOINT ["sandctl"]
CMD ["watch", "--log-format", "json"]
