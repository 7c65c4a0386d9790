"""The status codes that the simulator answers with."""

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
INVALID_DEVICE = 101
INVALID_IMAGE = 200
INVALID_CONTEXT = 201
INVALID_HANDLE = 400
NOT_FOUND = 500
NOT_READY = 600
ILLEGAL_ADDRESS = 700
LAUNCH_OUT_OF_RESOURCES = 701
ALREADY_REGISTERED = 712
NOT_REGISTERED = 713
LAUNCH_FAILED = 719
COOPERATIVE_LAUNCH_TOO_LARGE = 720
NOT_SUPPORTED = 801
INVALID_CLUSTER_SIZE = 912
UNKNOWN = 999


class Refusal(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


def require(condition: object, code: int = INVALID_VALUE) -> None:
    if not condition:
        raise Refusal(code)
