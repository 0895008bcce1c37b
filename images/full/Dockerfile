FROM sandctl-claude:latest

USER root
RUN apt-get update \
 && apt-get install -y --no-install-recommends build-essential golang-go pkg-config python3-dev \
 && rm -rf /var/lib/apt/lists/*

ENV GOBIN=/home/sandbox/.local/bin
USER sandbox
