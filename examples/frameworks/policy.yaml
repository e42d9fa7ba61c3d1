# The policy of this example. The workers' own tools are granted like those that they serve.
rules:
  - name: small-refunds
    match: {requester: orchestrator, provider: billing}
    allow: {tools: [settle, refund]}
    arguments:
      refund: {order: any, amount: {max: 50}}

  - name: mail-to-customers
    match: {requester: orchestrator, provider: mailer}
    allow: {tools: [notify, send_email]}
    arguments:
      send_email: {to: {email: ["*@customer.example"]}, body: any}

  - name: clerks-look
    match: {requester: clerk, provider: billing}
    allow: {tools: [refunded]}
