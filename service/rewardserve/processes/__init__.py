"""One command as several processes: a supervisor, the engine, and the fronts. `serve` is the way in."""
