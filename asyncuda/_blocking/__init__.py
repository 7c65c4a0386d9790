"""`open_blocking`: a device for threads, with no event loop in sight."""
