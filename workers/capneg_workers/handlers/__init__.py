"""One handler for each group of messages. Every message that they get is authenticated."""
