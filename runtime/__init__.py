"""The asyncio shell: the log on NATS, the runner, config and the embedded server."""
