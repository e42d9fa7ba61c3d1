"""The controller: it admits workloads, carries out operators' changes, and ends NATS users."""
