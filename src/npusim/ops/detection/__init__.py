"""Object detection: box overlaps, suppression, coding, pooling and target assignment."""
