"""The connection to a broker, and all that an agent does over it."""
