"""Other libraries' work on a task's stream: `run`, and `capture` of it as a graph."""
