"""A seccomp filter for the few system calls that reach past namespaces and limits."""

import errno
import platform
import socket
import struct

from stepwire.errors import ConfigurationError

_MACHINES = ("x86_64", "aarch64")
# Each pair has a value for each of those machines.
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_SOCKET = (41, 198)
_MISSING = {
    # The kernel's keyrings are shared with the host.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # With these a guest could take over the process that ends it.
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    # These hold memory that no process is charged for.
    "memfd_create": (319, 279),
    "shmget": (29, 194),
    "msgget": (68, 186),
    # io_uring opens sockets unseen by this filter. The rest only expose the kernel.
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "syslog": (103, 116),
}
_FIRST_X32_CALL = 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCH, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000


def seccomp_filter() -> bytes:
    if platform.machine() not in _MACHINES:
        raise ConfigurationError(f"The sandbox runs on {' and '.join(_MACHINES)} only.")
    machine = _MACHINES.index(platform.machine())
    missing = _FAIL_WITH | errno.ENOSYS
    # Other families, such as a virtual machine's vsock, ignore the network namespace.
    families = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    program = [
        _instruction(_LOAD, _ARCH),
        _return_unless(_AUDIT_ARCH[machine], missing),
        _instruction(_LOAD, _NUMBER),
        _return_if(_IF_AT_LEAST, _FIRST_X32_CALL, missing),
        *(_return_if(_IF_EQUAL, numbers[machine], missing) for numbers in _MISSING.values()),
        _return_unless(_SOCKET[machine], _ALLOW),
        _instruction(_LOAD, _FIRST_ARGUMENT),
        *(_return_if(_IF_EQUAL, family, _ALLOW) for family in families),
        _instruction(_RETURN, _FAIL_WITH | errno.EACCES),
    ]
    return b"".join(program)


def _return_if(test: int, value: int, verdict: int) -> bytes:
    return _instruction(test, value, skip_if_false=1) + _instruction(_RETURN, verdict)


def _return_unless(value: int, verdict: int) -> bytes:
    return _instruction(_IF_EQUAL, value, skip_if_true=1) + _instruction(_RETURN, verdict)


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
