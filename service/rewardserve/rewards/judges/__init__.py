"""Rewards that ask a language model, or a user's function, for a verdict."""
