"""Sets of paths: the pattern language, membership, and exact set algebra."""
