FROM sandctl-base:latest

USER root
RUN pip install --no-cache-dir ipykernel matplotlib numpy pandas

# Or its cache of fonts would be in every snapshot.
ENV MPLCONFIGDIR=/tmp/matplotlib
USER sandbox
