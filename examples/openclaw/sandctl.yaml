# sandctl's own keys, which OpenClaw would refuse, on top of its file. For yours: ~/.openclaw/openclaw.json
$include: openclaw.json
controller: {name: openclaw-example}
agents:
  list:
    - id: family
      sandbox: {idleTimeout: 10m, egress: {allow: ["*.example.org"]}}
