"""`npusim parity`: the same programs on a real card and on npusim, and where the two differ."""
