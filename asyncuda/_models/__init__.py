"""Other libraries' work on the caller's streams: `run`, and `capture` of it as a graph."""
