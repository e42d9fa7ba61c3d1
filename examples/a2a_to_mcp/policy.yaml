rules:
  - name: planners-ask-for-reviews
    match: {requester: planner, provider: reviewer}
    allow: {skills: [review], features: ["input:text/plain"]}

  # The reviewer has no allow of its own for the files. It gets these for a caller's review.
  - name: what-a-review-may-use
    match: {requester: reviewer, provider: files}
    skill_tools:
      review:
        tools: [read_file]
        scope: {read: ["/**/project/src/**"]}
