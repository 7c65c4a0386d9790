"""Which operations a new one must follow, given the bytes that it touches."""
