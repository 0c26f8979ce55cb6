"""The desktop GUI, which only runs the command line and reads its output files."""
