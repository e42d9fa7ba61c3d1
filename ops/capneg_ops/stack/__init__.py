"""The servers that `capneg up` runs from a folder, and their supervisor."""
