"""A slow, plain model of the decision, and seeded inputs to compare it with the engine on.

It imports nothing from capneg, so that a mistake has to be made twice to go unseen.
"""
