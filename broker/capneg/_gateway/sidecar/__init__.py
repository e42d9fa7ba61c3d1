"""`capneg sidecar`: an agent for a program that has only HTTP."""
