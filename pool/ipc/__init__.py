"""What a parent and its child share: a channel for messages, and memory."""
