"""The cache's format, its reader and its one writer."""
