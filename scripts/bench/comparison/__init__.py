"""The table of `make bench`: every command beside another checkout and beside other libraries, on the same work."""
