"""`relay demo`: a small shop whose orders reach a handler and a webhook, through a crash and a hang."""
