# The policy of delegation.py.
rules:
  - name: planners-use-coders
    match: {requester: "planner*", provider: "coder*"}
    allow:
      tools: [read_file, write_file, run_tests]
      scope: {read: ["/project/**"], write: ["/project/src/**"]}

  - name: testers-only-look
    match: {requester: "tester*", provider: "coder*"}
    allow:
      tools: [read_file, run_tests]
      scope: {read: ["/project/**"]}

  - name: baseline
    max_ttl: 15m
    max_delegation_depth: 1   # a grant may have children, but no grandchildren
