controller: {name: chat-example, maxContainers: 50}
agents:
  defaults:
    sandbox:
      mode: all
      scope: session
      idleTimeout: 10m
      docker: {image: sandctl-data:latest, memory: 1g, pidsLimit: 256}
      disk: 1g
      snapshots: {keep: 20}
      # A chat's container goes after a quiet day, and its files after a quiet month.
      prune: {idleHours: 24, workspaceDays: 30}
