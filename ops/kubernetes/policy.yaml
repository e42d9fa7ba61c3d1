# The controller stores this if there is no policy yet. Afterwards, use `capneg policy set`.
rules:
  - name: planners-read-through-coders
    match: {requester: planner, provider: coder}
    allow:
      tools: [read_file]
      scope: {read: ["/project/**"]}
    max_ttl: 15m
