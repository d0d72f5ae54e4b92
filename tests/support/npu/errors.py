"""How the emulated device fails. Like the real runtime, it raises RuntimeErrors with a code in the text."""


class DeviceError(RuntimeError):
    """The device refuses something, or would silently get it wrong."""


class Hang(DeviceError):
    """The real device would wait for ever."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise DeviceError(message)
