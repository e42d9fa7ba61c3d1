"""A deployment on disk, and the servers that `capneg up` runs from it."""
