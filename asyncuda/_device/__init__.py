"""The Device that users hold, and how one is opened and closed."""
