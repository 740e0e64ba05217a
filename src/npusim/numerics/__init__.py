"""Mathematics that operators share, in plain torch. It knows no device and no rule."""
