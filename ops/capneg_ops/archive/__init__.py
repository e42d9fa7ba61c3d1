"""The archiver, which moves old records out of JetStream, and serves them to readers."""
