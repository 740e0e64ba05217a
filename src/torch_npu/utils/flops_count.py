from npusim.ops import flops


class FlopsCounter:
    """Counts the operations of products, convolutions and fused attention. All instances share one count."""

    def start(self) -> None:
        flops.enable(True)

    def stop(self) -> None:
        """Also clears the count."""
        flops.enable(False)
        flops.counts.recorded = flops.counts.traversed = 0
        flops.counts.paused = False

    def pause(self) -> None:
        flops.counts.paused = True

    def resume(self) -> None:
        flops.counts.paused = False

    def get_flops(self) -> list[int]:
        """Without the work done while paused, such as recomputation, and with it."""
        return [flops.counts.recorded, flops.counts.traversed]
