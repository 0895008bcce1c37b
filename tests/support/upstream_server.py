"""An MCP server for sandctl to front: on stdio, or with a port, on streamable HTTP."""

import os
import sys

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("upstream", log_level="ERROR")


@server.tool()
def get_pid() -> str:
    return str(os.getpid())


@server.tool()
def get_credential(context: Context) -> str:
    request = context.request_context.request
    return str(len(request.headers["authorization"] if request else os.environ["TOKEN"]))


@server.tool()
def crash() -> str:
    os._exit(1)


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
