"""General operators that move, select or pack elements."""
