"""The asyncio process that callers talk to."""
