"""The stateless worker, and the stores that it uses. Internal to capneg."""
