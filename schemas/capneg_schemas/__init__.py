"""The data that all of capneg shares, with no I/O and no clocks. Internal to capneg.

Each line imports only from those below it:

    wire, grant, credentials    messages on NATS, the signed grant, the `.creds` files
    records, signing            what JetStream keeps; keys and signatures
    decision, documents         the engine's result; the descriptor, request and policy
    scopes, encoding            sets of paths; canonical JSON and digests
    errors
"""
