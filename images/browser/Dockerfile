FROM sandctl-base:latest

USER root
# Only noVNC's pages are wanted; its package would bring Node and OpenStack's libraries along.
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      chromium fonts-liberation fonts-noto-color-emoji websockify x11vnc xvfb \
 && cd /tmp && apt-get download novnc && dpkg-deb --extract novnc_*.deb novnc \
 && cp -r novnc/usr/share/novnc /usr/share/ && mkdir -p /usr/share/doc && cp -r novnc/usr/share/doc/novnc /usr/share/doc/ \
 && rm -rf /tmp/novnc* /var/lib/apt/lists/*

USER sandbox
