"""Files: atomic writes, format versions and migrations."""
