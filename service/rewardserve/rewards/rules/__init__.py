"""Rewards that a program computes, and the processes that run it."""
