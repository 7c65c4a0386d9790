"""What an open device holds outside the loop: its context, streams and threads."""
