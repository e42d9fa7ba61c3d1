"""What a worker keeps in its two servers.

JetStream is trusted, and holds all that must survive: start with `layout`. `audit` writes the
decisions and `history` reads them, from the streams and from the `archive`. Redis is neither
trusted nor durable: `redis`, `cache`, `presence` and `handshakes`.
"""
