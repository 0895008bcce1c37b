# shellcheck shell=bash
# Shared by the scripts: a virtual environment, an engine, and the base image's parent.
# It must work in macOS's bash 3.2, with BSD tools, wherever it does not ask `can_install` first.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
VENV=$ROOT/.venv
# Short, because sockets live here; outside the checkout, because the engine mounts things in it.
ENGINE_DIR=${SANDCTL_DEV_ENGINE_DIR:-/var/lib/sandctl-dev}
ENGINES=$ROOT/scripts/engines
our_engines=

say() { printf '==> %s\n' "$*" >&2; }
die() { say "$*"; exit 1; }
ask_engine() { "$VENV/bin/python" "$ROOT/scripts/lib/engine.py" "$@"; }
can_install() { [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; }

apt_install() (
  say "Installing $* with apt."
  mkdir -p "$ENGINE_DIR"
  exec 7>"$ENGINE_DIR/apt.lock" # set-up steps run side by side
  flock 7
  # Keeps a package from starting its service: Docker's would rewrite the firewall.
  if [ ! -e /usr/sbin/policy-rc.d ]; then
    trap 'rm -f /usr/sbin/policy-rc.d' EXIT
    printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin /usr/sbin/policy-rc.d
  fi
  apt-get update -qq || say "Some package lists did not update; trying with those at hand."
  # Debian's engine packages conflict with Docker's own, which apt would remove to make room.
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-remove --no-install-recommends "$@" >/dev/null
)

# Each argument is PROGRAM:PACKAGE.
need() {
  local entry missing=
  for entry in "$@"; do command -v "${entry%:*}" >/dev/null || missing="$missing ${entry#*:}"; done
  # shellcheck disable=SC2086  # a list of words
  [ -z "$missing" ] || apt_install $missing
}

# Debian 13's files, in a folder or a tar. Further arguments go to mmdebstrap.
bootstrap_debian() {
  local target=$1 unused
  shift
  command -v mmdebstrap >/dev/null || apt_install mmdebstrap debian-archive-keyring
  for unused in doc info locale man; do set -- "$@" "--dpkgopt=path-exclude=/usr/share/$unused/*"; done
  # Where no registry answers, packages often come through a proxy with its own authority.
  if [ -d /usr/local/share/ca-certificates ]; then
    # shellcheck disable=SC2016  # mmdebstrap supplies $1
    set -- "$@" '--customize-hook=sync-in /usr/local/share/ca-certificates /usr/local/share/ca-certificates' \
      '--customize-hook=chroot "$1" update-ca-certificates >/dev/null'
  fi
  mmdebstrap --quiet --dpkgopt=force-unsafe-io "$@" trixie "$target"
}

install_project() {
  local python=${PYTHON:-python3} stamp=$VENV/.installed lock=$ROOT/requirements-dev.txt
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    say "sandctl needs Python 3.11 or later. Install it, or set PYTHON to its path."
    return 1
  fi
  if ! cat "$ROOT/pyproject.toml" "$lock" | cmp -s - "$stamp"; then
    say "Installing sandctl into $VENV."
    if ! "$python" -c 'import ensurepip' 2>/dev/null && can_install; then apt_install python3-venv; fi
    "$python" -m venv "$VENV"
    "$VENV/bin/pip" install -qq --constraint "$lock" uv
    # uv is many times faster, and only pip knows of a mirror that is set in its own config.
    VIRTUAL_ENV=$VENV "$VENV/bin/uv" pip install -q --constraint "$lock" --editable "${ROOT}[dev]" ||
      "$VENV/bin/pip" install -qq --constraint "$lock" --editable "${ROOT}[dev]"
    cat "$ROOT/pyproject.toml" "$lock" >"$stamp"
  fi
  PATH=$VENV/bin:$PATH:/usr/sbin
}

# Notes a private engine for `release_engine`, unless somebody else has started it.
claim_engine() { "$ENGINES" running "$1" || our_engines="$1 $our_engines"; }

# Uses the engine that answers, else starts a private one. Fails when there can be none.
find_engine() {
  ask_engine ping 2>/dev/null && return
  if ! can_install; then
    say "No container engine answers. Start Docker (https://docs.docker.com/get-docker/) so that 'docker ps' works for you, then run this again."
    return 1
  fi
  say "No container engine answers. Running a private one from $ENGINE_DIR; it changes no firewall rule, route or interface."
  claim_engine distro-docker
  DOCKER_HOST=$("$ENGINES" up distro-docker) || return
  ENGINE_LOOPBACK=$("$ENGINES" loopback distro-docker)
  export DOCKER_HOST ENGINE_LOOPBACK
}

# Podman and gVisor, for the tests. Podman runs privately, and its containers get no network.
find_other_engines() {
  can_install || return 0
  need runsc:runsc || say "There is no gVisor to install."
  [ -z "${PODMAN_HOST:-}" ] || return 0
  claim_engine distro-podman
  if PODMAN_HOST=$("$ENGINES" up distro-podman); then export PODMAN_HOST; fi
}

# Stops only what this run started. The engines' images stay, for the next run.
release_engine() {
  local kind
  for kind in $our_engines; do "$ENGINES" down "$kind" || true; done
  our_engines=
}

find_parent_image() (
  ask_engine pull-parent 2>/dev/null && return
  if ! can_install; then
    say "Can't pull debian:trixie-slim. Load it into the engine ('docker load'), then run this again."
    return 1
  fi
  say "No registry answers. Building a local debian:trixie-slim from Debian's packages (about a minute)."
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  bootstrap_debian "$folder/root.tar" --variant=minbase --include=ca-certificates
  ask_engine import-parent "$folder/root.tar"
)
