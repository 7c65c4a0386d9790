"""Arrays inside users' containers: finding them, and building a container around new ones."""
