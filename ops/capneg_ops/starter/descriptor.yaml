# What a provider offers. Every key but `agent` is optional.
agent: coder
version: 1.4.0                # the agent's own
ttl: 1h                       # no grant lasts longer

protocols:                    # best first
  - {name: mcp, versions: [2025-06-18, 2025-11-25]}
options:                      # one value of each is agreed; `none` makes an option optional
  compression: [zstd, none]
features: [streaming]         # on only when asked for

tools: [read_file, write_file, bash]
scope:
  read: ["/project/**"]
  write: ["/project/**"]
  forbid: ["/project/secrets"]  # and all that lies beneath it
