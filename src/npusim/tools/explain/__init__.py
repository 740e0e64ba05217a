"""`npusim explain`: a rule, an operator, or the rules behind an error from a real card."""
