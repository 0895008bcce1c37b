# An agent with a browser of its own, which can load example.org and nothing else.
#
#   python browse.py https://example.org      drives it from the host, with Playwright
#   sandctl browser                           gives an address at which to watch its screen
controller: {name: browsing-example}
agents:
  defaults:
    sandbox:
      mode: all
      browser: {enabled: true}
      egress: {allow: [example.org, "*.example.org"]}
tools: {sandbox: {tools: {alsoAllow: [browser]}}}
