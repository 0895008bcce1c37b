controller: {name: chat-example, maxContainers: 50}
agents:
  defaults:
    sandbox:
      mode: all
      scope: session
      idleTimeout: 10m
      docker: {memory: 512m, pidsLimit: 256}
      # A chat's container goes after a quiet day, and its files after a quiet month.
      prune: {idleHours: 24, workspaceDays: 30}
