"""Reward models: render, run on an engine, read out."""
