"""The operator's live page. It needs NATS and the operator's credentials, and nothing else."""
