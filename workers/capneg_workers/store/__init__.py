"""What a worker keeps in its two servers.

JetStream is trusted, and holds all that must survive: `jetstream`, `streams`, `audit`, `grants`,
`registry`, `offers` and `keys`. Redis is neither trusted nor durable: `redis`, `cache`, `presence`
and `handshakes`.
"""
