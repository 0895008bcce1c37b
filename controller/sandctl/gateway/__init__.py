"""What a sandbox may reach through its sockets: tools, allowed hosts, credentials and its browser."""
