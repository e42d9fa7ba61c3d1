# What a requester speaks and asks for. Every key but `agent` is optional.
agent: planner
ttl: 10m

protocols:
  - {name: mcp, min: 2025-03-26}
options:
  compression: [zstd, none]

require:                      # all of this, or there is no grant
  tools: [read_file]
  scope: {read: ["/project/**"]}

want:                         # as much of this as can be had
  features: [streaming]
  tools: [write_file]
  scope: {write: ["/project/src/**"]}
