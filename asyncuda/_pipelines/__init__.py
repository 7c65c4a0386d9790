"""`map` and `prefetch`."""
