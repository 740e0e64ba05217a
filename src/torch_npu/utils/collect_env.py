from npusim.target import machine


def get_cann_version() -> str:
    return machine.cann()
