"""What callers and files bring: messages, samples and tables."""
