"""What a rule is, how it is turned off, and where its findings go. Nothing here knows an operator."""
