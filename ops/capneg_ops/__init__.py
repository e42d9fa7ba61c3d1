"""The `capneg` command and the local stack. Internal to capneg."""
