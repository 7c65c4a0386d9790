"""The device pool and the pinned pool."""
