"""The rule that `grpo.toml` adds for tool use."""


def looked_up(messages, reference):
    """Only the trainer writes a tool's turn, so the policy cannot earn this by spelling a result."""
    results = [message["content"] for message in messages if message["role"] == "tool"]
    return {"score": str(reference) in results, "calls": len(results)}
