"""This machine's programs, processes, ports and files."""
