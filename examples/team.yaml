# Three agents under one policy. Try: sandctl -c examples/team.yaml plan
controller:
  name: example-team

agents:
  defaults:
    sandbox:
      mode: all
      docker:
        memory: 512m
        env: {LANG: C.UTF-8, LOG_LEVEL: info}
  list:
    - id: coder
      sandbox:
        docker:
          initCommand: git init --quiet && echo "first draft" > notes.txt
    - id: reviewer
      sandbox:
        scope: session
        sessions: [nightly]
    - id: intern
