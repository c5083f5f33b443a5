"""One file for each host. Importing this package imports no host."""
