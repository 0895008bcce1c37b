controller: {name: version-1, stateDir: state}
agents:
  defaults:
    sandbox: {mode: all, scope: session, pool: 1, docker: {image: "example.org/agent:1", user: "1000:1000", env: {A: b}}}
