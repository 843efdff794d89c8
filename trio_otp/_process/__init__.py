"""Processes: mailboxes, addresses, signals, lifecycles and the blocks that own them."""
