# yaml-language-server: $schema=./sandctl.schema.json
controller:
  name: NAME  # ties these sandboxes to this file, wherever it moves

agents:
  defaults:
    sandbox:
      mode: all              # off, non-main, all
      scope: agent           # one sandbox for each: session, agent, or one shared
      workspaceAccess: none  # none, ro, rw
      docker:
        image: sandctl-base:latest  # built on first need
        memory: 2g
        cpus: 1
  list:
    - id: main
    # - {id: work, workspace: ~/code/app, sandbox: {workspaceAccess: rw}}
