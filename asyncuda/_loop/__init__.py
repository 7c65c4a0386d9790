"""What asyncuda needs from asyncio and trio, and from threads."""
