FROM sandctl-base:latest

USER root
# Node takes no certificates from the system unless told, and a proxy may have its own.
ENV NODE_EXTRA_CA_CERTS=/etc/ssl/certs/ca-certificates.crt
RUN apt-get update \
 && apt-get install -y --no-install-recommends jq less nodejs npm python3-pip python3-venv ripgrep \
 && rm -rf /var/lib/apt/lists/*
# Older npm also installs the build for musl, which is 300 MB and unused.
RUN npm install --global --cache /tmp/npm @anthropic-ai/claude-code \
 && find /usr/local/lib/node_modules -type d -name 'claude-code-*-musl' -prune -exec rm -rf {} + \
 && rm -rf /tmp/npm

# The root is read-only: an update comes by rebuilding the image, and `npm install -g` goes to the home.
ENV DISABLE_AUTOUPDATER=1 \
    NPM_CONFIG_PREFIX=/home/sandbox/.local \
    NPM_CONFIG_UPDATE_NOTIFIER=false
USER sandbox
