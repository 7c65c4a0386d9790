"""Other libraries' arrays, streams and events."""
