"""From token ids to head outputs. `choice` is the way in."""
