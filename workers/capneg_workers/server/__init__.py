"""From NATS to a handler and back: intake, authentication, dispatch and replies. Also HTTP."""
