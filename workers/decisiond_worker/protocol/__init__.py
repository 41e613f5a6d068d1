"""All that the gateway imports from this package: request and answer types, and the socket messages."""
