# The operator's word. Every rule that matches a pair applies, and a deny always wins.
# A pair that no rule with an `allow` matches is refused.
rules:
  - name: planners-use-coders
    match: {requester: "planner*", provider: "coder*"}
    allow:
      tools: ["read_*", write_file, "bash:git"]
      features: [streaming]
      scope: {read: ["/project/**"], write: ["/project/src/**"]}

  - name: baseline            # no `match`, so it applies to everyone
    deny:
      tools: ["bash:rm"]      # this denies plain `bash` too, which would cover it
      scope: ["/**/.env"]
    min_versions: {mcp: 2025-06-18}
    max_ttl: 15m
