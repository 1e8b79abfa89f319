"""Reading archives and compressed files."""
