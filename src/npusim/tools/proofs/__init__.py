"""The two programs of each rule: writing them out, running them, and what is made of them."""
