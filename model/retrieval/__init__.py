"""Finding the moments that match a query. A search of words imports no torch."""
